/* As much of libcuda as HTCondor's tools need to count GPUs. CUDA's order is its own. */
#include <stdio.h>
#include <string.h>

#include "call.h"

static struct device *by_ordinal(int ordinal) {
    struct device *d;
    for (unsigned i = 0; (d = board_at(i)) && d->cuda != ordinal; i++) {}
    return d;
}

API int cuInit(unsigned flags) { ENTER(NULL); return 0; }
API int cuDriverGetVersion(int *version) { *version = 12080; return 0; }

API int cuDeviceGetCount(int *count) {
    for (*count = 0; by_ordinal(*count); ++*count) {}
    return 0;
}

API int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return !by_ordinal(ordinal); }
API int cuDeviceGetName(char *out, int size, int n) { snprintf(out, size, "%s", by_ordinal(n)->model); return 0; }
API int cuDeviceGetAttribute(int *out, int attribute, int n) { *out = attribute == 13 ? 1410000 : attribute == 16 ? 108 : 1; return 0; }
API int cuDeviceTotalMem_v2(size_t *out, int n) { *out = (by_ordinal(n)->memory - by_ordinal(n)->reserve) * MIB; return 0; }
API int cuDeviceComputeCapability(int *major, int *minor, int n) { *major = by_ordinal(n)->gpm ? 9 : 8; *minor = 0; return 0; }
API int cuDeviceGetPCIBusId(char *out, int size, int n) { snprintf(out, size, "0000:%02X:00.0", (int)by_ordinal(n)->bus); return 0; }

API int cuDeviceGetUuid(unsigned char out[16], int n) {
    const char *text = by_ordinal(n)->uuid + strlen("GPU-");
    for (int i = 0; i < 16; i++, text += 2) {
        if (*text == '-') text++;
        sscanf(text, "%2hhx", &out[i]);
    }
    return 0;
}
