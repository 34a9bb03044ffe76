/* Copies buffers, and combines them in rank order, as the call's tuning says.
 * The caller's rounding, flushing and trapping modes have no effect. */
#ifndef SYMMCOMM_REDUCE_H
#define SYMMCOMM_REDUCE_H

#include <string.h>

#include "path.h"

/* Writes the result to `target`, and to `copy` unless that is NULL. Either may be one of the inputs. */
void sc_reduce(const sc_call *call, const char *const *inputs, int world, size_t bytes, char *target, char *copy);

/* Does the same for whole cache lines of two inputs, and relays as many. */
void sc_reduce_and_relay(const sc_call *call, const char *const *inputs, size_t bytes, char *target, char *copy, sc_relay relay);

/* Sums the inputs as the norm's next `bytes`, which begin at byte `start` of its input. */
void sc_normalise(const sc_call *call, const char *const *inputs, int world, size_t start, size_t bytes);

/* Like memcpy, for memory that another core has just used or is about to. */
static inline void sc_copy(const sc_call *call, char *to, const char *from, size_t bytes) {
    if (call->tuning.uses_memcpy) memcpy(to, from, bytes);
    else call->tuning.path->copy(to, from, bytes, call->tuning.streams);
}

/* Copies to memory that is too large to stay in the cache, and to `copy` as well unless that is NULL. */
static inline void sc_stream(const sc_call *call, char *to, const char *from, size_t bytes, char *copy) {
    call->tuning.path->stream(to, from, bytes, copy);
}

#endif
