/* What every entry point of the simulated NVML does first. */
#pragma once
#include "world.h"

enum {
    SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION,
    NOT_FOUND = 6, INSUFFICIENT_SIZE, TIMEOUT = 10,
};
#define MIB 1048576ULL
#define API __attribute__((visibility("default")))
typedef unsigned long long u64;

/* Milliseconds for a call, as users have timed them on an RTX 4090, an H100 and a GB10. No one timed OTHER. */
#define MEMORY_MS 0.012
#define RATES_MS 0.02
#define OTHER_MS 0.1
#define PROCESS_LIST_MS 0.25
#define GPM_METRICS_MS 0.3
#define GPM_SAMPLE_MS 1.06
#define SAMPLES_MS 1.5
#define PROCESS_SAMPLES_MS 1.55
#define ENERGY_MS 2.5
#define POWER_MS 3.6

extern double initialised_at;

/* Waits its turn, takes its time, catches up with the journal, and hangs or fails as it is set to. */
int enter(struct device *, double usual_ms);
void leave(int *);
#define ENTER_FOR(d, usual_ms) \
    __attribute__((cleanup(leave))) int entry_error = enter(d, usual_ms); \
    if (entry_error) return entry_error
#define ENTER(d) ENTER_FOR(d, OTHER_MS)
/* For calls that the library may answer from its memory, whatever has become of the GPU. */
#define ENTER_CACHED(d) ENTER((d)->cached_identity ? NULL : (d))
/* For calls that a MIG slice's handle doesn't take. */
#define ENTER_BOARD_FOR(d, usual_ms) \
    ENTER_FOR(d, usual_ms); \
    if (d->parent >= 0) return INVALID_ARGUMENT
#define ENTER_BOARD(d) ENTER_BOARD_FOR(d, OTHER_MS)
