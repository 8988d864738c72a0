/* The part of cuDNN that a convolution needs. It offers one engine, which only counts.
 *
 * TensorFlow describes an operation, puts it in a graph, asks which engines can run
 * that, and makes a plan of one. Each descriptor takes on the kind of convolution of
 * the one that it is made from, so that a plan knows what it runs.
 */
#include <cudnn.h>
#include <stdlib.h>

#include "mock_cuda.h"

enum Convolution { NO_CONVOLUTION, FORWARD, INPUT_GRADIENT, FILTER_GRADIENT };
typedef struct { enum Convolution convolution; } Descriptor;

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
cudnnStatus_t cudnnGetProperty(libraryPropertyType property, int *value) {
  *value = property == MAJOR_VERSION   ? CUDNN_MAJOR
           : property == MINOR_VERSION ? CUDNN_MINOR
                                       : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}
const char *cudnnGetErrorString(cudnnStatus_t status) { return "says the mock cuDNN"; }

static enum Convolution convolution_of(cudnnBackendDescriptorType_t type) {
  switch (type) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR: return FORWARD;
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR: return INPUT_GRADIENT;
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR: return FILTER_GRADIENT;
    default: return NO_CONVOLUTION;
  }
}

static void inherit(Descriptor *heir, const Descriptor *source) {
  if (source && source->convolution != NO_CONVOLUTION) *heir = *source;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
  Descriptor *descriptor = malloc(sizeof *descriptor);
  descriptor->convolution = convolution_of(type);
  *made = descriptor;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  free(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR)
    for (int64_t i = 0; i < count; i++) inherit(descriptor, ((Descriptor **)values)[i]);
  return CUDNN_STATUS_SUCCESS;
}

/* The engine has no knobs and no notes. All else has one value, and a number is 0. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
  int is_empty = name == CUDNN_ATTR_ENGINE_KNOB_INFO ||
                 name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES ||
                 type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE;
  if (count) *count = is_empty ? 0 : 1;
  if (is_empty || !room || !values) return CUDNN_STATUS_SUCCESS;
  if (type == CUDNN_TYPE_INT64) *(int64_t *)values = 0;
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) inherit(*(Descriptor **)values, descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t operands) {
  switch (((Descriptor *)plan)->convolution) {
    case FORWARD: current_counts()->convolutions++; break;
    case INPUT_GRADIENT: current_counts()->input_gradients++; break;
    case FILTER_GRADIENT: current_counts()->filter_gradients++; break;
    case NO_CONVOLUTION: break;
  }
  return CUDNN_STATUS_SUCCESS;
}
