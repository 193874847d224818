/* What the files for GPUs share. The rest of the library calls them through client.h. */
#ifndef LIBCLIENT_GPU_H
#define LIBCLIENT_GPU_H

#include "client.h"

#include <device/gpu.h>

/* ---- gpu_regions.c ---- */

/* The GPU through which the tensor's region is imported or pinned here, or GPU_NONE. */
int gpu_of_region(const tstage_tensor *tensor);
int gpu_pin_region(const tstage_tensor *tensor, int gpu);
/* Lets go of the regions that the broker has retired; it cannot take them back by itself. */
struct gpu_survey {
    uint32_t dropped;
    uint32_t kept;
};
struct gpu_survey gpu_drop_retired(void);

/* ---- gpu_release.c ---- */

/* Starts, or wakes, the thread that finishes releases and looks for retired regions. */
int gpu_watch(void);
/* Captures the work that may be using the tensor. False if there can be none. */
bool gpu_fence_for(const tstage_tensor *tensor, struct gpu_fence *fence);
void gpu_release_after_fork(void);

#endif
