/* The one way in which ranks wait for each other. */
#ifndef SYMMCOMM_SYNC_H
#define SYMMCOMM_SYNC_H

#include "state.h"

/* A step posts this rank's outbox, waits until every peer has posted its own, and compares signatures.
 *
 * A mailbox belongs to its owner until the owner posts it in step s, and then to the peers until
 * they post step s + 1. The owner next touches it after step s + 1, so no exit barrier is needed. */
void sc_post_step(sc_engine *engine);

/* Returns 0, SC_SUSPENDED, or a fault after recording which peers are missing. It may be repeated. */
int sc_await_step(sc_engine *engine);

#endif
