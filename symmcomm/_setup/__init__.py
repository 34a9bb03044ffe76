"""How ranks find each other, share memory and agree to use the kernels. It builds an engine, then is gone."""
