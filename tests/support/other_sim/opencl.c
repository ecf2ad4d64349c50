/* An OpenCL vendor library for the real ICD loader. SIMULATED_OPENCL lists its devices, separated by spaces:
 *
 *     PLATFORM,HOW,DOMAIN:BUS:SLOT.FUNCTION[,UUID_AS_32_HEX_DIGITS]
 *
 * HOW is the way that it tells its address (khr, nv, amd or mute), or cpu for a device that is no GPU. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 16, NOT_FOUND = -1, INVALID_VALUE = -30, TYPE_CPU = 2, TYPE_GPU = 4 };

struct object {
    void **calls;
    unsigned platform, address[4];
    char how[8], uuid[33];
};

static void *calls[256];
static struct object platforms[MOST], devices[MOST];
static unsigned platform_count, device_count;

static int give(const void *value, size_t size, size_t room, void *out, size_t *used) {
    if (out && room < size) return INVALID_VALUE;
    if (out) memcpy(out, value, size);
    if (used) *used = size;
    return 0;
}
#define TEXT(text) give(text, strlen(text) + 1, room, out, used)
#define VALUE(value) give(&(value), sizeof(value), room, out, used)

static int platform_info(struct object *platform, unsigned name, size_t room, void *out, size_t *used) {
    (void)platform;
    return TEXT(name == 0x904 ? "cl_khr_icd" : name == 0x901 ? "OpenCL 3.0 simulated" : "simulated");
}

static int device_ids(struct object *platform, uint64_t types, unsigned room, struct object **out, unsigned *count) {
    unsigned found = 0;
    for (struct object *d = devices; d < devices + device_count; d++) {
        if (d->platform != platform - platforms || !(types & (strcmp(d->how, "cpu") ? TYPE_GPU : TYPE_CPU))) continue;
        if (d == devices && getenv("GPU_DEVICE_ORDINAL")) continue;
        if (out && found < room) out[found] = d;
        found++;
    }
    if (count) *count = found;
    return found ? 0 : NOT_FOUND;
}

static int device_info(struct object *d, unsigned name, size_t room, void *out, size_t *used) {
    int khr = !strcmp(d->how, "khr"), nv = !strcmp(d->how, "nv"), amd = !strcmp(d->how, "amd");
    unsigned slot_and_function = d->address[2] << 3 | d->address[3];
    uint8_t bytes[24] = {0};
    char text[128];
    uint64_t memory = 16ull << 30;
    switch (name) {
    case 0x101F: return VALUE(memory);
    case 0x102B: sprintf(text, "Simulated GPU %d", (int)(d - devices)); return TEXT(text);
    case 0x102F: return TEXT("OpenCL 3.0 simulated");
    case 0x1030:
        sprintf(text, "cl_khr_fp64 %s %s", d->uuid[0] ? "cl_khr_device_uuid" : "",
                khr ? "cl_khr_pci_bus_info" : nv ? "cl_nv_device_attribute_query" : amd ? "cl_amd_device_attribute_query" : "");
        return TEXT(text);
    case 0x106A:
        for (int i = 0; i < 16; i++) sscanf(d->uuid + 2 * i, "%2hhx", &bytes[i]);
        return give(bytes, 16, room, out, used);
    case 0x410F: return khr ? VALUE(d->address) : INVALID_VALUE;
    case 0x4008: return nv ? VALUE(d->address[1]) : INVALID_VALUE;
    case 0x4009: return nv ? VALUE(slot_and_function) : INVALID_VALUE;
    case 0x400A: return nv ? VALUE(d->address[0]) : INVALID_VALUE;
    case 0x4037:
        bytes[0] = 1;
        for (int i = 1; i < 4; i++) bytes[20 + i] = d->address[i];
        return amd ? VALUE(bytes) : INVALID_VALUE;
    }
    return INVALID_VALUE;
}

static int platform_ids(unsigned room, struct object **out, unsigned *count) {
    for (unsigned i = 0; out && i < room && i < platform_count; i++) out[i] = &platforms[i];
    if (count) *count = platform_count;
    return 0;
}

__attribute__((constructor)) static void start(void) {
    calls[1] = platform_info, calls[2] = device_ids, calls[3] = device_info;
    char *list = getenv("SIMULATED_OPENCL");
    for (char *word = list ? strtok(strdup(list), " ") : NULL; word && device_count < MOST; word = strtok(NULL, " ")) {
        struct object *d = &devices[device_count++];
        unsigned *a = d->address;
        sscanf(word, "%u,%7[a-z],%x:%x:%x.%x,%32s", &d->platform, d->how, a, a + 1, a + 2, a + 3, d->uuid);
        d->calls = platforms[d->platform].calls = calls;
        if (d->platform >= platform_count) platform_count = d->platform + 1;
    }
    if (getenv("SIMULATED_OPENCL_TALKS")) puts("a vendor library's greeting");
}

void *clGetExtensionFunctionAddress(const char *name) {
    return !strcmp(name, "clIcdGetPlatformIDsKHR") ? (void *)platform_ids : !strcmp(name, "clGetPlatformInfo") ? (void *)platform_info : NULL;
}
