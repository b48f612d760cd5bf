// Stands in for the driver, and prints what an exported header asks of it.
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

int fake_image = 90;
const char* fake_parameters = "";  // a letter for each: m for a map, or i, q or f as in Python's struct

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return fake_image ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult cuModuleUnload(CUmodule module) { return module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)module;
  printf("function %s\n", name);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = fake_image;
  return attribute == CU_FUNC_ATTRIBUTE_BINARY_VERSION ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) printf("allow %d shared bytes\n", value);
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) printf("allow large clusters %d\n", value);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((uintptr_t)map % 128) return CUDA_ERROR_INVALID_VALUE;
  printf("encode f16=%d swizzle128=%d l2_128=%d interleave=%d fill=%d", type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
         swizzle == CU_TENSOR_MAP_SWIZZLE_128B, promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B, interleave, fill);
  for (unsigned i = 0; i < rank; i++)
    printf(" [%d %d %u %u]", (int)shape[i], i ? (int)strides[i - 1] : 0, box[i], steps[i]);
  printf("\n");
  snprintf((char*)map, sizeof *map, "map@%d", (int)(uintptr_t)data);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = 132;
  return attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction function, int threads, size_t shared) {
  *count = 2048 / threads;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function, const CUlaunchConfig* c) {
  *count = (int)(2048 / c->blockDimX * 120 / c->gridDimX);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void** extra) {
  int pdl = c->numAttrs && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
            c->attrs->value.programmaticStreamSerializationAllowed;
  for (unsigned i = 0; i < c->numAttrs; i++)
    if (c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && c->attrs[i].value.cooperative) printf("cooperative ");
  printf("launch %ux%ux%u of %ux%ux%u shared=%u stream=%d pdl=%d:", c->gridDimX, c->gridDimY, c->gridDimZ,
         c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, (int)(uintptr_t)c->hStream, pdl);
  for (size_t i = 0; i < strlen(fake_parameters); i++) switch (fake_parameters[i]) {
    case 'm': printf(" %s", (char*)parameters[i]); break;
    case 'i': printf(" %d", *(int*)parameters[i]); break;
    case 'q': printf(" %lld", *(long long*)parameters[i]); break;
    case 'f': printf(" %g", *(float*)parameters[i]); break;
  }
  printf("\n");
  return CUDA_SUCCESS;
}
