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

/* Takes the lock, catches up with the journal, and hangs or fails as the driver or device is set to. */
int enter(struct device *);
void leave(int *);
#define ENTER(d) \
    __attribute__((cleanup(leave))) int entry_error = enter(d); \
    if (entry_error) return entry_error
/* For calls that a MIG slice's handle doesn't take. */
#define ENTER_BOARD(d) \
    ENTER(d); \
    if (d->parent >= 0) return INVALID_ARGUMENT
