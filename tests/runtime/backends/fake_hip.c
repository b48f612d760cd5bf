/* A stand-in for libamdhip64.so, which hands each call's name and arguments to the tests.

To hold its prototypes and numbers to AMD's, compile it against their header, of which Triton's wheel has a copy:

    cc -fsyntax-only -D__HIP_PLATFORM_AMD__ -I <site-packages>/triton/backends/amd/include fake_hip.c
*/

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
_Static_assert(sizeof(hipDeviceProp_tR0600) == 1472, "");
_Static_assert(__builtin_offsetof(hipDeviceProp_tR0600, multiProcessorCount) == 388, "");
_Static_assert(__builtin_offsetof(hipDeviceProp_tR0600, gcnArchName) == 1160, "");
_Static_assert(hipErrorNoDevice == 100 && hipStreamCaptureModeRelaxed == 2 && hipEventDisableTiming == 2, "");
#else
typedef __SIZE_TYPE__ size_t;
typedef int hipError_t, hipStreamCaptureStatus, hipStreamCaptureMode;
typedef void *hipModule_t, *hipFunction_t, *hipStream_t, *hipEvent_t, *hipDeviceptr_t, hipDeviceProp_tR0600;
#endif

typedef unsigned long long word;
int (*handler)(const char* name, const word* arguments, int count);

#define W (word)
#define HAND(...) { word all[] = {0, __VA_ARGS__}; return handler ? handler(__func__, all + 1, sizeof all / 8 - 1) : 100; }

const char* hipGetErrorName(hipError_t error) { return error == 701 ? "hipErrorLaunchOutOfResources" : "hipErrorUnknown"; }
const char* hipGetErrorString(hipError_t error) { return "as the test asked"; }
hipError_t hipGetLastError(void) HAND()
hipError_t hipRuntimeGetVersion(int* version) HAND(W version)
hipError_t hipGetDeviceCount(int* count) HAND(W count)
hipError_t hipGetDevice(int* device) HAND(W device)
hipError_t hipSetDevice(int device) HAND(W device)
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* properties, int device) HAND(W properties, W device)
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) HAND(W module, W image)
hipError_t hipModuleGetFunction(hipFunction_t* f, hipModule_t module, const char* name) HAND(W f, W module, W name)
hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                 unsigned bz, unsigned shared, hipStream_t stream, void** parameters, void** extra)
    HAND(W f, gx, gy, gz, bx, by, bz, shared, W stream, W parameters, W extra)
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) HAND(W stream, W status)
hipError_t hipStreamSynchronize(hipStream_t stream) HAND(W stream)
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) HAND(W stream, W event, flags)
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) HAND(W mode)
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) HAND(W event, flags)
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) HAND(W event, W stream)
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) HAND(W ms, W start, W stop)
hipError_t hipEventDestroy(hipEvent_t event) HAND(W event)
hipError_t hipMalloc(void** pointer, size_t size) HAND(W pointer, size)
hipError_t hipFree(void* pointer) HAND(W pointer)
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t count, hipStream_t stream)
    HAND(W to, value, count, W stream)
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t size, hipStream_t stream)
    HAND(W to, W from, size, W stream)
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void* from, size_t size, hipStream_t stream)
    HAND(W to, W from, size, W stream)
