/* Utilization, memory, processes and energy. */
#include <math.h>
#include <string.h>
#include <time.h>

#include "call.h"

/* Slot k of the ring ends at k periods after a phase that differs by device. */
static double slot_end(const struct device *d, long k) { return (k + fmod((d - devices) * 0.37, 1)) * d->period; }
static long newest_slot(const struct device *d) { return floor((now() - driver.late - slot_end(d, 0)) / d->period); }

/* The seconds in which the GPU reads as busy with no work: from `stuck_since` until the next context. */
static double stuck_between(const struct device *d, double start, double end) {
    struct stretch stuck = {.start = d->stuck_since, .end = FOREVER};
    for (int i = 0; i < d->stretch_count; i++)
        if (d->stretches[i].start > stuck.start) stuck.end = fmin(stuck.end, d->stretches[i].start);
    return d->stuck_since ? overlap(&stuck, start, end) : 0;
}

static unsigned slot_percent(const struct device *d, long k) {
    double start = slot_end(d, k - 1), end = slot_end(d, k);
    return lround(100 * fmin(1, (busy_between(d, start, end) + stuck_between(d, start, end)) / d->period));
}

static u64 timestamp(const struct device *d, long k) {
    static double epoch;
    if (!epoch) {
        struct timespec t;
        clock_gettime(CLOCK_REALTIME, &t);
        epoch = t.tv_sec + t.tv_nsec / 1e9 - now();
    }
    double base = !strcmp(driver.clock, "epoch") ? epoch : !strcmp(driver.clock, "boot") ? 0 : 7e6;
    return (base + driver.step + slot_end(d, k)) * 1e6;
}

static long oldest_slot_after(const struct device *d, long newest, u64 since) {
    long k = newest + 1;
    while (k > newest - RING_SLOTS + 1 && timestamp(d, k - 1) > since && slot_end(d, k - 2) >= d->created) k--;
    return k;
}

struct sample {
    u64 timestamp, value;
};

API int nvmlDeviceGetSamples(struct device *d, int type, u64 since, int *value_type, unsigned *count, struct sample *out) {
    ENTER_BOARD_FOR(d, out ? SAMPLES_MS : RATES_MS);
    if (d->mig || d->no_samples || type != 1) return NOT_SUPPORTED;
    *value_type = 1;
    unsigned room = *count;
    *count = out ? 0 : RING_SLOTS;
    if (!out) return SUCCESS;
    if (!room) return INVALID_ARGUMENT;
    long newest = newest_slot(d), oldest = oldest_slot_after(d, newest, since);
    /* Storage order, so a read across the ring's end comes newest first. */
    long wrap = newest - newest % RING_SLOTS;
    for (int pass = 0; pass < 2; pass++) {
        for (long k = oldest; k <= newest && *count < room; k++) {
            unsigned percent = d->junk ? 0x7ffffff0 : slot_percent(d, k);
            if ((k < wrap) == pass && (percent || !d->silent)) out[(*count)++] = (struct sample){timestamp(d, k), percent};
        }
    }
    return *count ? SUCCESS : NOT_FOUND;
}

API int nvmlDeviceGetUtilizationRates(struct device *d, unsigned out[2]) {
    ENTER_BOARD_FOR(d, RATES_MS);
    out[0] = d->junk ? 0x7ffffff0 : slot_percent(d, newest_slot(d));
    out[1] = d->junk ? 0x7ffffff0 : out[0] / 2;
    return d->mig ? NOT_SUPPORTED : SUCCESS;
}

/* The one process that a slot records: whoever ran at that instant. MPS work is its server's. */
static int slot_pid(const struct device *d, long k) {
    u64 hash = (u64)k * 0x9E3779B97F4A7C15ULL;
    for (int round = 0; round < 2 && !driver.even; round++) hash = (hash ^ hash >> 29) * 0xD6E8FEB86659FD93ULL;
    double start = slot_end(d, k - 1), end = slot_end(d, k);
    double point = (hash >> 11) / 9007199254740992.0 * busy_between(d, start, end);
    for (int i = 0; i < d->stretch_count; i++) {
        const struct stretch *s = &d->stretches[i];
        if ((point -= s->busy * overlap(s, start, end)) >= 0) continue;
        for (int j = 0; s->kind == MPS_CLIENT && j < d->stretch_count; j++)
            if (d->stretches[j].kind == MPS_SERVER) return d->stretches[j].pid;
        return s->pid;
    }
    return 0;
}

struct process_sample {
    unsigned pid;
    u64 timestamp;
    unsigned sm, memory, encoder, decoder;
};

API int nvmlDeviceGetProcessUtilization(struct device *d, struct process_sample *out, unsigned *count, u64 since) {
    ENTER_BOARD_FOR(d, out ? PROCESS_SAMPLES_MS : RATES_MS);
    if (d->mig || d->no_samples) return NOT_SUPPORTED;
    if (d->empty_sizing && !out) return *count = 0, SUCCESS;
    if (!out || *count < 100) return *count = 100, INSUFFICIENT_SIZE;
    long newest = newest_slot(d), oldest = oldest_slot_after(d, newest, since);
    *count = 0;
    for (long k = oldest; k <= newest; k++) {
        unsigned pid = slot_pid(d, k), row = 0;
        if (!pid) continue;
        while (row < *count && out[row].pid != pid) row++;
        if (row == *count) out[(*count)++] = (struct process_sample){pid};
        out[row].timestamp = timestamp(d, newest);
        out[row].sm += slot_percent(d, k);
    }
    for (unsigned row = 0; row < *count; row++) out[row].sm = lround((double)out[row].sm / (newest - oldest + 1));
    if (!*count || d->hides_processes) return NOT_FOUND;
    /* Real drivers add rows with impossible pids, values over 100 and old timestamps. */
    out[(*count)++] = (struct process_sample){0, timestamp(d, newest), 55};
    out[(*count)++] = (struct process_sample){out[0].pid, timestamp(d, newest), 4000};
    if (since) out[(*count)++] = (struct process_sample){out[0].pid, since - 1, 90};
    return SUCCESS;
}

static u64 used_bytes(struct device *d) {
    double mib = d->overhead;
    for (struct device *part = d->mig || d->parent >= 0 ? devices : d; part->uuid[0]; part++) {
        if (shows_on(part, d)) {
            if (part != d) end_dead_processes(part);
            for (struct stretch *s = part->stretches; s < part->stretches + part->stretch_count; s++)
                if (s->end == FOREVER) mib += s->memory + s->managed;
        }
        if (!d->mig && d->parent < 0) break;
    }
    return mib * MIB;
}

/* Total, free, used. Used includes the driver's reserve. */
API int nvmlDeviceGetMemoryInfo(struct device *d, u64 out[3]) {
    ENTER_FOR(d, MEMORY_MS);
    out[0] = d->memory * MIB;
    out[2] = d->junk ? ~0ULL : used_bytes(d) + (u64)d->reserve * MIB;
    out[1] = out[0] - out[2];
    return d->no_memory ? NOT_SUPPORTED : SUCCESS;
}

#ifndef OLD_DRIVER
/* Version, total, reserved, free, used. */
API int nvmlDeviceGetMemoryInfo_v2(struct device *d, u64 out[5]) {
    ENTER_FOR(d, MEMORY_MS);
    if ((unsigned)out[0] != 0x02000028) return 25;
    out[1] = d->memory * MIB;
    out[2] = d->reserve * MIB;
    out[4] = d->junk ? ~0ULL : used_bytes(d);
    out[3] = out[1] - out[2] - out[4];
    return d->no_memory ? NOT_SUPPORTED : SUCCESS;
}
#endif

struct process {
    unsigned pid;
    u64 memory;
    unsigned gi, ci;
};

static int list_processes(struct device *d, int kind, unsigned *count, struct process *out) {
    ENTER_FOR(d, PROCESS_LIST_MS);
    unsigned room = out ? *count : 0;
    *count = 0;
    for (struct device *part = d->mig ? devices : d; part->uuid[0] && !d->hides_processes; part++) {
        if (shows_on(part, d)) {
            if (part != d) end_dead_processes(part);
            for (struct stretch *s = part->stretches; s < part->stretches + part->stretch_count; s++) {
                if (s->end != FOREVER || (s->kind == MPS_SERVER ? COMPUTE : s->kind) != kind) continue;
                bool slice = part->parent >= 0;
                if (*count < room)
                    out[*count] = (struct process){s->pid, d->junk ? ~0ULL : (u64)(s->memory * MIB),
                                                   slice ? (unsigned)part->gi : ~0u, slice ? (unsigned)part->ci : ~0u};
                ++*count;
            }
        }
        if (!d->mig) break;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define LIST(name, kind) \
    API int name(struct device *d, unsigned *count, struct process *out) { return list_processes(d, kind, count, out); }
LIST(nvmlDeviceGetComputeRunningProcesses_v2, COMPUTE)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, GRAPHICS)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, MPS_CLIENT)
#ifndef OLD_DRIVER
LIST(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS_CLIENT)
#endif

static double joules_until(struct device *d, double end) {
    double busy = board_busy_until(d, end) - d->busy_at_reset;
    return IDLE_WATTS * (end - fmax(driver.loaded, d->reset_at)) + BUSY_WATTS * busy;
}

API int nvmlDeviceGetTotalEnergyConsumption(struct device *d, u64 *millijoules) {
    ENTER_BOARD_FOR(d, ENERGY_MS);
    double time = d->energy_frozen_at ? fmin(now(), d->energy_frozen_at) : now();
    double joules = joules_until(d, time) * (1 + d->energy_error) + d->module_watts * (time - driver.loaded);
    *millijoules = d->junk ? 0x7ffffffffffffff2ULL : (u64)(1000 * joules);
    return d->no_samples ? NOT_SUPPORTED : SUCCESS;
}

API int nvmlDeviceGetPowerUsage(struct device *d, unsigned *milliwatts) {
    ENTER_BOARD_FOR(d, POWER_MS);
    double end = now();
    *milliwatts = d->junk ? 0x7ffffff0 : lround(1000 * (joules_until(d, end) - joules_until(d, end - 0.02)) / 0.02);
    return SUCCESS;
}
