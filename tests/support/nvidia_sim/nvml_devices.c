/* Loading, enumeration, identity and health. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "call.h"

static int copy(char *out, unsigned size, const char *text) {
    return (unsigned)snprintf(out, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlInitWithFlags(unsigned flags);
API int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
API int nvmlShutdown(void) { return SUCCESS; }
API const char *nvmlErrorString(int code) { return "simulated error"; }
API int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(NULL); return copy(out, size, driver.version); }

API int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(NULL);
    for (*count = 0; board_at(*count); ++*count) {}
    return SUCCESS;
}

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out) {
    { ENTER(NULL); *out = board_at(index); }
    if (!*out) return INVALID_ARGUMENT;
    ENTER_CACHED(*out);
    return SUCCESS;
}

/* Fails when any GPU is lost, and takes no MIG UUID. */
API int nvmlDeviceGetHandleByUUID(const char *uuid, struct device **out) {
    ENTER(NULL);
    *out = NULL;
    struct device *d;
    for (unsigned i = 0; (d = board_at(i)); i++) {
        if (d->error) return d->error;
        if (!strcmp(d->uuid, uuid)) *out = d;
    }
    return *out ? SUCCESS : NOT_FOUND;
}

API int nvmlDeviceGetUUID(struct device *d, char *out, unsigned size) { ENTER_CACHED(d); return copy(out, size, d->uuid); }

API int nvmlDeviceGetName(struct device *d, char *out, unsigned size) {
    ENTER(d);
    return d->model[0] ? copy(out, size, d->model) : INVALID_ARGUMENT;
}

struct pci {
    char legacy[16];
    unsigned domain, bus, device, id, subsystem;
    char bus_id[32];
};

API int nvmlDeviceGetPciInfo_v3(struct device *d, struct pci *out) {
    ENTER_BOARD(d);
    *out = (struct pci){.bus = d->bus};
    sprintf(out->legacy, "0000:%02X:00.0", out->bus & 255);
    sprintf(out->bus_id, "00000000:%02X:00.0", out->bus & 255);
    return SUCCESS;
}

/* The bits of clock events at which the simulated clock is halved. */
#define SLOWDOWNS 0xE8

#define GETTER(name, type, value, ...) \
    API int name(struct device *d, ##__VA_ARGS__, type *out) { ENTER_BOARD(d); *out = (value); return SUCCESS; }
GETTER(nvmlDeviceGetMinorNumber, unsigned, d->minor)
GETTER(nvmlDeviceGetTemperature, unsigned, d->junk ? 0x7ffffff0 : 40 + 30 * busy_between(d, now() - 1, now()), int sensor)
GETTER(nvmlDeviceGetClockInfo, unsigned, d->junk ? 0x7ffffff0 : (u64)d->clock_events & SLOWDOWNS ? 705 : 1410, int clock)
GETTER(nvmlDeviceGetMaxClockInfo, unsigned, 1410, int clock)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, 1000 * (IDLE_WATTS + BUSY_WATTS))
GETTER(nvmlDeviceGetFanSpeed, unsigned, 30)
GETTER(nvmlDeviceGetTotalEccErrors, u64, d->junk ? 0x7ffffffffffffff2ULL : uncorrected ? (u64)d->ecc : 0, int uncorrected, int counter)
GETTER(nvmlDeviceGetMaxMigDeviceCount, unsigned, d->mig ? 7 : 0)
GETTER(nvmlDeviceGetTemperatureThreshold, unsigned, d->junk ? 0x7ffffff0 : 95, int threshold)
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, d->junk ? 0x7ffffffffffffff2ULL : (u64)d->clock_events)

struct field_value {
    unsigned id, scope;
    long long time, latency;
    int type, error;
    union { unsigned narrow; u64 wide; };
};

/* Negative for a field that this board or driver lacks. Rows can't be read while there are MIG instances. */
static double field(struct device *d, unsigned id) {
    double busy = busy_between(d, now() - 0.02, now()) / 0.02;
    switch (id) {
    case 4: return d->ecc;
    case 82: return 45 + 30 * busy_between(d, now() - 1, now()) + d->memory_heat;
    case 94: return d->pcie_replays;
    case 142: return d->mig ? -1 : d->remapped_corrected;
    case 143: return d->mig ? -1 : d->remapped_uncorrected;
    case 144: return d->mig ? -1 : d->remap_pending;
    case 145: return d->mig ? -1 : d->remap_failed;
#ifndef OLD_DRIVER
    case 230: return d->recovery_action;
#endif
    case 186: return strcmp(driver.version, "525") < 0 ? -1 : 1000 * (IDLE_WATTS + BUSY_WATTS * busy) + 0.5;
    }
    return -1;
}

API int nvmlDeviceGetFieldValues(struct device *d, int count, struct field_value *values) {
    ENTER_BOARD_FOR(d, POWER_MS);
    for (struct field_value *v = values; v < values + count; v++) {
        double value = d->no_fields ? -1 : field(d, v->id);
        v->error = value < 0 ? NOT_SUPPORTED : SUCCESS;
        v->type = v->id == 4 ? 3 : 1;
        /* What the driver doesn't set is not zero. */
        v->wide = v->error ? 1 : 0x7ffffffffffffff2ULL;
        if (v->error || d->junk) continue;
        if (v->type == 3) v->wide = value;
        else v->narrow = value;
    }
    return SUCCESS;
}

#ifndef OLD_DRIVER
GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, d->junk ? 0x7ffffffffffffff2ULL : (u64)d->clock_events)

API int nvmlDeviceGetNumaNodeId(struct device *d, unsigned *node) {
    ENTER_BOARD(d);
    *node = d->numa;
    return d->numa ? SUCCESS : NOT_SUPPORTED;
}

struct fabric {
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
};

API int nvmlDeviceGetGpuFabricInfo(struct device *d, struct fabric *out) {
    ENTER_BOARD(d);
    *out = (struct fabric){.status = d->fabric_status, .state = d->fabric_state};
    return SUCCESS;
}
#endif

API int nvmlDeviceGetEccMode(struct device *d, int *current, int *pending) {
    ENTER_BOARD(d);
    *current = *pending = 1;
    return SUCCESS;
}

API int nvmlDeviceGetCudaComputeCapability(struct device *d, int *major, int *minor) {
    ENTER_BOARD(d);
    *major = d->gpm ? 9 : 8;
    *minor = 0;
    return SUCCESS;
}

API int nvmlDeviceGetMigMode(struct device *d, unsigned *current, unsigned *pending) {
    ENTER_BOARD(d);
    *current = *pending = d->mig;
    return d->mig || d->gpm ? SUCCESS : NOT_SUPPORTED;
}

API int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned index, struct device **out) {
    ENTER_BOARD(d);
    for (*out = devices; (*out)->uuid[0]; ++*out)
        if (*out != d && shows_on(*out, d) && (*out)->mig_index == index) return SUCCESS;
    return NOT_FOUND;
}

#define SLICE_GETTER(name, value) \
    API int name(struct device *d, unsigned *out) { ENTER(d); *out = (value); return d->parent < 0 ? NOT_SUPPORTED : SUCCESS; }
SLICE_GETTER(nvmlDeviceGetGpuInstanceId, d->gi)
SLICE_GETTER(nvmlDeviceGetComputeInstanceId, d->ci)

struct attributes {
    unsigned multiprocessors, engines[5], gi_slices, ci_slices;
    u64 megabytes;
};

API int nvmlDeviceGetAttributes_v2(struct device *d, struct attributes *out) {
    ENTER(d);
    *out = (struct attributes){16 * d->ci_slices, {0}, d->gi_slices, d->ci_slices, d->memory};
    return d->parent < 0 ? NOT_SUPPORTED : SUCCESS;
}
API int nvmlDeviceGetAttributes(struct device *d, struct attributes *out) { return nvmlDeviceGetAttributes_v2(d, out); }

#define XID_EVENT 0x8
#ifdef OLD_DRIVER
#define SUPPORTED_EVENTS 0x1FULL
#else
#define SUPPORTED_EVENTS 0xC01FULL
#endif

/* An event set has one of these for each device. */
struct registration {
    u64 types;
    int seen;
};

struct event {
    struct device *device;
    u64 type, data;
    unsigned gi, ci;
};

GETTER(nvmlDeviceGetSupportedEventTypes, u64, SUPPORTED_EVENTS)
API int nvmlEventSetCreate(struct registration **set) { ENTER(NULL); *set = calloc(MAX_DEVICES, sizeof **set); return SUCCESS; }
API int nvmlEventSetFree(struct registration *set) { free(set); return SUCCESS; }

API int nvmlDeviceRegisterEvents(struct device *d, u64 types, struct registration *set) {
    ENTER_BOARD(d);
    if (types & ~SUPPORTED_EVENTS) return NOT_SUPPORTED;
    set[d - devices] = (struct registration){types, d->xid_count};
    return SUCCESS;
}

/* Only an Xid event carries a number. */
API int nvmlEventSetWait_v2(struct registration *set, struct event *out, unsigned milliseconds) {
    ENTER(NULL);
    for (int i = 0; devices[i].uuid[0]; i++) {
        struct device *d = &devices[i];
        u64 type = d->event_type;
        if (!(set[i].types & type) || set[i].seen >= d->xid_count) continue;
        set[i].seen++;
        *out = (struct event){d, type, type == XID_EVENT ? d->xid : 0, (int)d->event_gi, ~0u};
        if (d->error_after_event) d->error = d->error_after_event;
        return SUCCESS;
    }
    return TIMEOUT;
}
