/* Copies of our own, and telling when the application's work is done. Events are polled: a host
 * callback is skipped after an error in the context, and its buffer would never return. */
#include "cuda_driver.h"

#include <stdatomic.h>

/* Ours does not wait for the default stream, on which a training step may be running. */
static CUstream own_stream(int gpu, struct device_problem *problem)
{
    static _Atomic(CUstream) streams[GPU_LIMIT];
    CUstream stream = streams[gpu];
    if (!stream && CUDA_TRY(problem, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING))
        streams[gpu] = stream;
    return stream;
}

/* With no source, it stores zeros. */
static bool store(int gpu, void *target, const void *source, uint64_t bytes,
                  struct device_problem *problem)
{
    if (bytes == 0)
        return true;
    if (!cuda_enter(gpu, problem))
        return false;
    CUstream stream = own_stream(gpu, problem);
    CUdeviceptr to = (uintptr_t)target;
    bool stored = stream &&
                  (source ? CUDA_TRY(problem, cuMemcpyAsync, to, (uintptr_t)source, bytes, stream)
                          : CUDA_TRY(problem, cuMemsetD8Async, to, 0, bytes, stream)) &&
                  CUDA_TRY(problem, cuStreamSynchronize, stream);
    cuda_leave();
    return stored;
}

bool gpu_copy(int gpu, void *target, const void *source, uint64_t bytes,
              struct device_problem *problem)
{
    return store(gpu, target, source, bytes, problem);
}

bool gpu_zero(int gpu, void *target, uint64_t bytes, struct device_problem *problem)
{
    return store(gpu, target, NULL, bytes, problem);
}

/* Of the stream, or with none of the whole context. */
static CUevent record(int gpu, CUstream stream)
{
    struct device_problem ignored;
    CUcontext context = stream || cuda.cuCtxRecordEvent ? cuda_enter(gpu, &ignored) : NULL;
    CUevent event = NULL;
    if (!context)
        return NULL;
    if (cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS &&
        (stream ? cuda.cuEventRecord(event, stream) : cuda.cuCtxRecordEvent(context, event)) !=
            CUDA_SUCCESS) {
        cuda.cuEventDestroy_v2(event);
        event = NULL;
    }
    cuda_leave();
    return event;
}

static bool is_in_use(int gpu)
{
    unsigned flags;
    int active;
    return cuda.cuDevicePrimaryCtxGetState(cuda_device(gpu), &flags, &active) == CUDA_SUCCESS &&
           active;
}

void gpu_fence_set(struct gpu_fence *fence, int gpu, void *stream, bool every_gpu)
{
    /* Recording fails for another GPU's stream, which then counts as none. */
    fence->events[gpu] = stream ? record(gpu, stream) : NULL;
    fence->pending = UINT64_C(1) << gpu;
    fence->failed = false;
    if (fence->events[gpu])
        return;
    for (int each = 0; each < cuda_gpu_count(); each++) {
        if (each == gpu || (every_gpu && is_in_use(each))) {
            fence->events[each] = record(each, NULL);
            fence->pending |= UINT64_C(1) << each;
        }
    }
}

static enum gpu_fence_state poll_gpu(int gpu, CUevent event, struct device_problem *problem)
{
    if (!cuda_enter(gpu, problem))
        return GPU_FENCE_FAILED;
    CUresult result = event ? cuda.cuEventQuery(event) : cuda.cuCtxSynchronize();
    if (event && result != CUDA_ERROR_NOT_READY)
        cuda.cuEventDestroy_v2(event);
    cuda_leave();
    if (result == CUDA_ERROR_NOT_READY)
        return GPU_FENCE_PENDING;
    return cuda_succeeded(result, "work on the GPU", problem) ? GPU_FENCE_PASSED : GPU_FENCE_FAILED;
}

enum gpu_fence_state gpu_fence_poll(struct gpu_fence *fence, uint64_t *drained,
                                    struct device_problem *problem)
{
    for (; fence->pending; fence->pending &= fence->pending - 1) {
        int gpu = __builtin_ctzll(fence->pending);
        CUevent event = fence->events[gpu];
        if (!event && !drained)
            return GPU_FENCE_PENDING;
        if (!event && *drained >> gpu & 1)
            continue;
        enum gpu_fence_state state = poll_gpu(gpu, event, problem);
        if (state == GPU_FENCE_PENDING)
            return state;
        if (!event)
            *drained |= UINT64_C(1) << gpu;
        fence->failed |= state == GPU_FENCE_FAILED;
    }
    return fence->failed ? GPU_FENCE_FAILED : GPU_FENCE_PASSED;
}

void gpu_fence_drop(struct gpu_fence *fence)
{
    for (; fence->pending; fence->pending &= fence->pending - 1) {
        struct device_problem ignored;
        int gpu = __builtin_ctzll(fence->pending);
        if (fence->events[gpu] && cuda_enter(gpu, &ignored)) {
            cuda.cuEventDestroy_v2(fence->events[gpu]);
            cuda_leave();
        }
    }
}
