// A stand-in for NVIDIA's management library, with four GPUs. Files in the folder $NVML_STAND_IN set its state:
//   N.mig    GPU N is split into two slices
//   N.error  the error code with which queries about GPU N fail
//   xids     a log of lines "N XID". Tests append to it. The Xid 0 stands for a reset of the GPU.
//
// An Xid has the effect that its class has in NVIDIA's catalogue. An event set gets only the lines that were written
// after a GPU was registered with it, as with the real library.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15, RESET_REQUIRED = 16 };
enum { GPUS = 4, XID_EVENT = 8, MAX_XIDS = 4096 };
typedef struct { int gpu, slice; } Handle, *Device;
typedef struct { Device device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
typedef struct { int next, is_registered[GPUS], since[GPUS]; } EventSet;
typedef struct { int count, gpu[MAX_XIDS], xid[MAX_XIDS]; } Log;

static FILE *open_file(const char *format, int gpu) {
    char name[64], path[4096];
    const char *folder = getenv("NVML_STAND_IN");
    snprintf(name, sizeof name, format, gpu);
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "/nowhere", name);
    return fopen(path, "r");
}

// The number in a file, 1 if it has none, or 0 if there is no such file.
static int setting(const char *format, int gpu) {
    int value = 1;
    FILE *file = open_file(format, gpu);
    if (!file) return 0;
    if (fscanf(file, "%d", &value) != 1) value = 1;
    return fclose(file), value;
}

static const Log *read_log(void) {
    static _Thread_local Log log;
    FILE *file = open_file("xids", 0);
    for (log.count = 0; file && log.count < MAX_XIDS; log.count++)
        if (fscanf(file, "%d %d", &log.gpu[log.count], &log.xid[log.count]) != 2) break;
    if (file) fclose(file);
    return &log;
}

static int has_had(int gpu, int xid) {
    const Log *log = read_log();
    int has = 0;
    for (int line = 0; line < log->count; line++)
        if (log->gpu[line] == gpu) has = log->xid[line] == xid || (has && log->xid[line] != 0);
    return has;
}

// What a query about a GPU's state returns. After a failure of its firmware (119, 120), a GPU needs a reset.
static int state(int gpu) {
    if (has_had(gpu, 79)) return GPU_IS_LOST;
    return has_had(gpu, 119) || has_had(gpu, 120) ? RESET_REQUIRED : setting("%d.error", gpu);
}

static Device handle(int gpu, int slice) {
    static Handle all[GPUS][4];
    all[gpu][slice] = (Handle){gpu, slice};
    return &all[gpu][slice];
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "580.82.07"), SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, Device *device) {
    return *device = handle(gpu, 0), state(gpu) == GPU_IS_LOST ? GPU_IS_LOST : SUCCESS;
}
int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    return snprintf(text, size, device->slice ? "MIG-%d-%d" : "GPU-%d", device->gpu, device->slice), SUCCESS;
}
// The numbers of the device files are not in the order of the indices, as on many real machines.
int nvmlDeviceGetMinorNumber(Device device, unsigned *minor) { return *minor = (device->gpu + 2) % GPUS, SUCCESS; }
int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    return snprintf(text, size, "NVIDIA H100 80GB HBM3%s", device->slice ? " MIG 3g.40gb" : ""), SUCCESS;
}
int nvmlDeviceGetUtilizationRates(Device device, unsigned rates[2]) {
    return rates[0] = rates[1] = 25 * device->gpu, device->slice ? NOT_SUPPORTED : state(device->gpu);
}
int nvmlDeviceGetMemoryInfo_v2(Device device, Memory *memory) {
    return memory->total = 80ULL << 30, memory->used = (unsigned long long)device->gpu << 30, state(device->gpu);
}
// Xid 48 is an uncorrected error.
int nvmlDeviceGetTotalEccErrors(Device device, int kind, int counter, unsigned long long *count) {
    return *count = kind == 1 && counter == 0 && has_had(device->gpu, 48), state(device->gpu);
}
int nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    return *current = *pending = setting("%d.mig", device->gpu), SUCCESS;
}
int nvmlDeviceGetMaxMigDeviceCount(Device device, unsigned *count) { return *count = device ? 7 : 0, SUCCESS; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned place, Device *slice) {
    return place == 0 || place == 2 ? (*slice = handle(device->gpu, place + 1), SUCCESS) : NOT_FOUND;
}

int nvmlEventSetCreate(EventSet **set) { return *set = calloc(1, sizeof **set), SUCCESS; }
int nvmlEventSetFree(EventSet *set) { return free(set), SUCCESS; }
// The last GPU is a model that does not support events.
int nvmlDeviceRegisterEvents(Device device, unsigned long long types, EventSet *set) {
    if (types != XID_EVENT || device->gpu == GPUS - 1) return NOT_SUPPORTED;
    set->is_registered[device->gpu] = 1;
    set->since[device->gpu] = read_log()->count;
    return SUCCESS;
}
int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0;; waited += 20, usleep(20000)) {
        for (const Log *log = read_log(); set->next < log->count;) {
            int line = set->next++, gpu = log->gpu[line];
            if (log->xid[line] == 0 || !set->is_registered[gpu] || line < set->since[gpu]) continue;
            *event = (Event){.device = handle(gpu, 0), .type = XID_EVENT, .data = log->xid[line]};
            return SUCCESS;
        }
        if (waited >= milliseconds) return TIMEOUT;
    }
}
