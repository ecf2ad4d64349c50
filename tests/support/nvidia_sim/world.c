#define _GNU_SOURCE
#include "world.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct device devices[MAX_DEVICES];
struct driver driver;

struct field {
    const char *name;
    size_t offset;
    bool text;
};
#define TEXT(type, name) {#name, offsetof(struct type, name), true}
#define NUMBER(type, name) {#name, offsetof(struct type, name), false}
#define D(name) NUMBER(device, name)

static const struct field device_fields[] = {
    TEXT(device, uuid), TEXT(device, model), D(present), D(parent), D(bus), D(minor), D(cuda), D(memory),
    D(reserve), D(overhead), D(gpm), D(mig), D(mig_index), D(gi), D(ci), D(gi_slices), D(ci_slices),
    D(period), D(error), D(hang), D(junk), D(silent), D(no_memory), D(no_samples), D(gpm_error),
    D(sm_scale), D(ecc), D(xid), D(xid_count), D(created), D(delay), D(gpm_delay), D(numa),
    D(clock_events), D(recovery_action), D(pcie_replays), D(memory_heat), D(no_fields),
    D(remapped_corrected), D(remapped_uncorrected), D(remap_pending), D(remap_failed),
    D(stuck_since), D(module_watts), D(energy_error), D(energy_frozen_at), D(cached_identity), D(event_type),
    D(event_gi), D(error_after_event), D(fabric_state), D(fabric_status), D(hides_processes), D(empty_sizing), {0}};
static const struct field driver_fields[] = {
    TEXT(driver, version), TEXT(driver, clock), NUMBER(driver, error), NUMBER(driver, hang),
    NUMBER(driver, step), NUMBER(driver, even), NUMBER(driver, loaded), NUMBER(driver, per_ci_gpm),
    NUMBER(driver, latency), NUMBER(driver, spins), NUMBER(driver, stalled_until), NUMBER(driver, start_seconds),
    NUMBER(driver, late), {0}};

double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_BOOTTIME, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void assign(void *target, const struct field *fields, char *pairs) {
    for (char *pair; (pair = strsep(&pairs, "\t"));) {
        char *name = strsep(&pair, "=");
        for (const struct field *f = fields; pair && f->name; f++) {
            if (strcmp(f->name, name)) continue;
            if (f->text) strncpy((char *)target + f->offset, pair, 95);
            else *(double *)((char *)target + f->offset) = strtod(pair, NULL);
        }
    }
}

/* TIME PID KIND BUSY SM MEMORY MANAGED. A kind of -1 closes the process's context. */
static void start_stretch(struct device *d, char *rest) {
    double v[7];
    for (int i = 0; i < 7; i++) v[i] = strtod(rest, &rest);
    int kept = 0;
    for (int i = 0; i < d->stretch_count; i++) {
        struct stretch s = d->stretches[i];
        if (s.pid == (int)v[1] && s.end > v[0]) s.end = v[0];
        if (s.end > v[0] - 80) {
            d->stretches[kept++] = s;
        } else {
            d->past_busy += s.busy * (s.end - s.start);
            d->past_sm += s.sm * (s.end - s.start);
        }
    }
    d->stretches = realloc(d->stretches, (kept + 1) * sizeof *d->stretches);
    if (v[2] >= 0) d->stretches[kept++] = (struct stretch){v[1], v[2], v[0], FOREVER, v[3], v[4], v[5], v[6]};
    d->stretch_count = kept;
}

static void apply(char *line) {
    char *what = strsep(&line, "\t");
    if (!line) return;
    if (!strcmp(what, "driver")) return assign(&driver, driver_fields, line);
    struct device *d = &devices[strtol(line, &line, 10) % MAX_DEVICES];
    if (!strcmp(what, "device")) assign(d, device_fields, line);
    if (!strcmp(what, "load")) start_stretch(d, line);
    if (!strcmp(what, "reset")) d->busy_at_reset = board_busy_until(d, d->reset_at = strtod(line, NULL));
}

void replay_journal(void) {
    static int fd = -1;
    static off_t position;
    static char buffer[8192];
    if (fd < 0 && getenv("SIMULATED_GPUS")) fd = open(getenv("SIMULATED_GPUS"), O_RDONLY | O_CLOEXEC);
    for (;;) {
        ssize_t size = pread(fd, buffer, sizeof buffer, position);
        char *line = buffer, *end;
        while (size > 0 && (end = memchr(line, '\n', buffer + size - line))) {
            *end = 0;
            apply(line);
            line = end + 1;
        }
        if (line == buffer) return;
        position += line - buffer;
    }
}

/* The driver closes the context of a process that was killed. */
void end_dead_processes(struct device *d) {
    for (int i = 0; i < d->stretch_count; i++) {
        struct stretch *s = &d->stretches[i];
        if (s->end == FOREVER && kill(s->pid, 0) && errno == ESRCH) s->end = now();
    }
}

struct device *board_at(unsigned n) {
    for (struct device *d = devices; d->uuid[0]; d++)
        if (d->present && d->parent < 0 && n-- == 0) return d;
    return NULL;
}

bool shows_on(const struct device *part, const struct device *whole) {
    if (part == whole) return true;
    if (part->parent < 0 || !part->present) return false;
    return whole->parent < 0 ? &devices[(int)part->parent] == whole
                             : part->parent == whole->parent && part->gi == whole->gi;
}

double overlap(const struct stretch *s, double start, double end) {
    double seconds = (s->end < end ? s->end : end) - (s->start > start ? s->start : start);
    return seconds > 0 ? seconds : 0;
}

double busy_between(const struct device *d, double start, double end) {
    double seconds = 0;
    for (int i = 0; i < d->stretch_count; i++) seconds += d->stretches[i].busy * overlap(&d->stretches[i], start, end);
    return seconds;
}

double board_busy_until(const struct device *d, double end) {
    double busy = total_until(d, end, false);
    for (struct device *part = devices; d->mig && part->uuid[0]; part++)
        if (part->parent == d - devices) busy += total_until(part, end, false) * part->ci_slices / 7;
    return busy;
}

double total_until(const struct device *d, double end, bool sm) {
    if (!sm) return d->past_busy + busy_between(d, 0, end);
    double seconds = d->past_sm;
    for (int i = 0; i < d->stretch_count; i++) seconds += d->stretches[i].sm * overlap(&d->stretches[i], 0, end);
    return seconds;
}
