/* One step with no data, so it only exchanges signatures. It is the barrier, stands for an empty call, and
 * goes before a fallback call, so that ranks which disagree get an error rather than wait in different libraries. */
#include "state.h"

static void send(UNUSED sc_engine *engine, UNUSED const sc_call *call, UNUSED const sc_message *message,
                 UNUSED size_t turn) {}

static bool receive(UNUSED sc_engine *engine, UNUSED const sc_call *call, UNUSED const sc_message *message,
                    UNUSED size_t turn) {
    return false;
}

KERNEL(handshake)
