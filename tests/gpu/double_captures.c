/* The capture of a graph, as far as cuda.h says what invalidates one. Nothing is replayed. */
#include "double.h"

#include <pthread.h>

static struct capture {
    CUstream stream; /* NULL: there is none */
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool spoiled;
} capture;

static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void double_begin_capture(CUstream stream, CUstreamCaptureMode mode)
{
    LOCKED;
    capture = (struct capture){stream, mode, pthread_self(), false};
}

CUresult double_end_capture(void)
{
    LOCKED;
    capture.stream = NULL;
    return capture.spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    STARTED;
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    IN_CONTEXT;
    *status = is_captured(stream, false) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                         : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

static bool spoil_if(bool forbidden)
{
    capture.spoiled |= forbidden;
    return forbidden;
}

bool capture_forbids_thread(void)
{
    if (!capture.stream || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    return spoil_if(pthread_equal(capture.thread, pthread_self())
                        ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
                        : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                              thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

bool capture_forbids_context(CUcontext context)
{
    return spoil_if(capture.stream && context_of_stream(capture.stream) == context);
}

bool is_captured(CUstream stream, bool adding)
{
    bool captured = stream && stream == capture.stream;
    spoil_if(captured && adding);
    return captured;
}
