// A stand-in for CUDA's driver library, for the four GPUs of nvml.c. It has what the self-test and the job of
// `make gpu-check` call. While the file $LD_LIBRARY_PATH/no-fabric exists, Fabric Manager is not ready.
//
// If the machine has /dev/nvidiactl, CUDA needs /dev/nvidia-uvm too, and numbers only the GPUs that it can open.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NO_DEVICE = 100, SYSTEM_NOT_READY = 802, UNKNOWN = 999, GPUS = 4 };
static int visible[GPUS], visible_count;

static int can_open(const char *format, int number) {
    char path[64];
    snprintf(path, sizeof path, format, number);
    return access("/dev/nvidiactl", F_OK) != 0 || access(path, R_OK | W_OK) == 0;
}

int cuInit(unsigned flags) {
    char path[4096], *names = getenv("CUDA_VISIBLE_DEVICES");
    snprintf(path, sizeof path, "%s/no-fabric", getenv("LD_LIBRARY_PATH"));
    if (flags || !can_open("/dev/nvidia-uvm", 0)) return UNKNOWN;
    if (access(path, F_OK) == 0) return SYSTEM_NOT_READY;
    int open[GPUS], open_count = 0, number;
    for (int gpu = 0; gpu < GPUS; gpu++)
        if (can_open("/dev/nvidia%d", (gpu + 2) % GPUS)) open[open_count++] = gpu;
    visible_count = 0;
    for (char *name = strtok(strdup(names ? names : "0,1,2,3"), ","); name; name = strtok(NULL, ",")) {
        if (sscanf(name, "%*3[A-Z]-%d", &number) == 1 && can_open("/dev/nvidia%d", (number + 2) % GPUS))
            visible[visible_count++] = number;
        else if (sscanf(name, "%d", &number) == 1 && number < open_count)
            visible[visible_count++] = open[number];
        else
            break;
    }
    return visible_count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) { return *count = visible_count, SUCCESS; }
int cuDeviceGet(int *device, int number) { return *device = visible[number], SUCCESS; }
int cuDeviceGetUuid(unsigned char uuid[16], int device) { return memset(uuid, 0, 16), uuid[15] = device, SUCCESS; }
int cuDevicePrimaryCtxRetain(void) { return SUCCESS; }
int cuCtxSetCurrent(void) { return SUCCESS; }
int cuCtxSynchronize(void) { return usleep(20000), SUCCESS; }
int cuModuleLoadData(void) { return SUCCESS; }
int cuModuleGetFunction(void) { return SUCCESS; }
int cuMemAlloc_v2(void **memory, size_t bytes) { return *memory = malloc(bytes), SUCCESS; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }

// Does what the job's one kernel does: it multiplies each value by a factor, a number of times.
int cuLaunchKernel(void *kernel, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned thread_y,
                   unsigned thread_z, unsigned shared_bytes, void *stream, void **arguments, void **extra) {
    uint32_t *values = *(uint32_t **)arguments[0], factor = 1;
    for (uint32_t round = 0; round < *(uint32_t *)arguments[2]; round++) factor *= *(uint32_t *)arguments[1];
    for (unsigned index = 0; index < blocks * threads; index++) values[index] *= factor;
    return SUCCESS;
}
