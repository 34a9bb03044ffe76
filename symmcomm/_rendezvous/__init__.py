"""How ranks find each other, share memory and agree to take the fast path."""
