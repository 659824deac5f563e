// A fake of NVIDIA's management library. Files in the folder $NVML_STAND_IN set its state:
//   N.lost  GPU N has fallen off its bus     N.ecc  it has an uncorrected error
//   N.mig   it is split into two slices      N.xid  an Xid event, consumed when it is read
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15, GPUS = 4, XID_EVENT = 8 };
typedef struct { int gpu, slice; } *Device;
typedef struct { Device device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static char *path(int gpu, const char *fact) {
    static _Thread_local char text[4096];
    const char *folder = getenv("NVML_STAND_IN");
    snprintf(text, sizeof text, "%s/%d.%s", folder ? folder : "/nowhere", gpu, fact);
    return text;
}
static int is(int gpu, const char *fact) { return access(path(gpu, fact), F_OK) == 0; }
static Device handle(int gpu, int slice) {
    static __typeof__(*(Device)0) all[GPUS][4];
    all[gpu][slice].gpu = gpu, all[gpu][slice].slice = slice;
    return &all[gpu][slice];
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.82.07"), SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, Device *device) {
    return *device = handle(gpu, 0), is(gpu, "lost") ? GPU_IS_LOST : SUCCESS;
}
int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    return snprintf(text, size, device->slice ? "MIG-%d-%d" : "GPU-%d", device->gpu, device->slice), SUCCESS;
}
int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    return snprintf(text, size, "NVIDIA H100 80GB HBM3%s", device->slice ? " MIG 3g.40gb" : ""), SUCCESS;
}
int nvmlDeviceGetUtilizationRates(Device device, unsigned rates[2]) {
    return rates[0] = rates[1] = 25 * device->gpu, device->slice ? NOT_SUPPORTED : SUCCESS;
}
int nvmlDeviceGetMemoryInfo_v2(Device device, Memory *memory) {
    return memory->total = 80ULL << 30, memory->used = (unsigned long long)device->gpu << 30, SUCCESS;
}
int nvmlDeviceGetTotalEccErrors(Device device, int kind, int counter, unsigned long long *count) {
    return *count = kind == 1 && counter == 0 && is(device->gpu, "ecc"), SUCCESS;
}
int nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    return *current = *pending = is(device->gpu, "mig"), SUCCESS;
}
int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) { return *count = device ? 7 : 0, SUCCESS; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned place, Device *slice) {
    return place == 0 || place == 2 ? (*slice = handle(device->gpu, place + 1), SUCCESS) : NOT_FOUND;
}
int nvmlEventSetCreate(void **set) { return *set = handle(0, 0), SUCCESS; }
int nvmlEventSetFree(void *set) { return set ? SUCCESS : NOT_FOUND; }
// The last GPU is a model that does not support events.
int nvmlDeviceRegisterEvents(Device device, unsigned long long types, void *set) {
    return set && types == XID_EVENT && device->gpu < GPUS - 1 ? SUCCESS : NOT_SUPPORTED;
}
int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0; set && waited < milliseconds; waited += 20, usleep(20000)) {
        for (int gpu = 0; gpu < GPUS; gpu++) {
            FILE *file = fopen(path(gpu, "xid"), "r");
            int has_one = file && fscanf(file, "%llu", &event->data) == 1;
            if (file) fclose(file);
            if (has_one) return unlink(path(gpu, "xid")), event->device = handle(gpu, 0), event->type = XID_EVENT, SUCCESS;
        }
    }
    return TIMEOUT;
}
