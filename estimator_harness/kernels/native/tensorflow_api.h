// The part of TensorFlow's C interface that the kernels call.
//
// The functions are looked up when the library is loaded. So it builds without TensorFlow, and
// one binary serves every version.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tf {

struct Construction;
struct Context;
struct KernelBuilder;
struct Locks;
struct OpBuilder;
struct Shape;
struct ShapeContext;
struct Status;
struct String {
  char opaque[24];
};
struct Tensor;

enum Type : int { kFloat = 1, kDouble = 2, kInt32 = 3, kInt64 = 9, kBool = 10 };
enum Code : int { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8, kFailedPrecondition = 9 };

using CopyFunction = void (*)(Context*, Tensor*, Tensor*);
using ShapeFunction = void (*)(ShapeContext*, Status*);

// Each function's result, its name after `TF_`, and its parameters.
#define TF_FUNCTIONS(X)                                                                           \
  X(Status*, NewStatus, ())                                                                       \
  X(void, DeleteStatus, (Status*))                                                                \
  X(void, SetStatus, (Status*, Code, const char*))                                                \
  X(Code, GetCode, (const Status*))                                                               \
  X(const char*, Message, (const Status*))                                                        \
  X(void, DeleteTensor, (Tensor*))                                                                \
  X(Type, TensorType, (const Tensor*))                                                            \
  X(int, NumDims, (const Tensor*))                                                                \
  X(int64_t, Dim, (const Tensor*, int))                                                           \
  X(int64_t, TensorElementCount, (const Tensor*))                                                 \
  X(size_t, TensorByteSize, (const Tensor*))                                                      \
  X(void*, TensorData, (const Tensor*))                                                           \
  X(const char*, StringGetDataPointer, (const String*))                                           \
  X(size_t, StringGetSize, (const String*))                                                       \
  X(OpBuilder*, NewOpDefinitionBuilder, (const char*))                                            \
  X(void, OpDefinitionBuilderAddInput, (OpBuilder*, const char*))                                 \
  X(void, OpDefinitionBuilderAddOutput, (OpBuilder*, const char*))                                \
  X(void, OpDefinitionBuilderAddAttr, (OpBuilder*, const char*))                                  \
  X(void, OpDefinitionBuilderSetIsStateful, (OpBuilder*, bool))                                   \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, (OpBuilder*, ShapeFunction))              \
  X(void, RegisterOpDefinition, (OpBuilder*, Status*))                                            \
  X(Shape*, NewShapeHandle, ())                                                                   \
  X(void, DeleteShapeHandle, (Shape*))                                                            \
  X(int64_t, ShapeInferenceContextNumInputs, (ShapeContext*))                                     \
  X(void, ShapeInferenceContextGetInput, (ShapeContext*, int, Shape*, Status*))                   \
  X(void, ShapeInferenceContextSetOutput, (ShapeContext*, int, Shape*, Status*))                  \
  X(Shape*, ShapeInferenceContextScalar, (ShapeContext*))                                         \
  X(Shape*, ShapeInferenceContextVectorFromSize, (ShapeContext*, size_t))                         \
  X(void, ShapeInferenceContextSubshape,                                                          \
    (ShapeContext*, Shape*, int64_t, int64_t, Shape*, Status*))                                   \
  X(void, ShapeInferenceContextConcatenateShapes,                                                 \
    (ShapeContext*, Shape*, Shape*, Shape*, Status*))                                             \
  X(KernelBuilder*, NewKernelBuilder,                                                             \
    (const char*, const char*, void* (*)(Construction*), void (*)(void*, Context*),               \
     void (*)(void*)))                                                                            \
  X(void, RegisterKernelBuilder, (const char*, KernelBuilder*, Status*))                          \
  X(void, OpKernelConstruction_GetAttrInt32, (Construction*, const char*, int32_t*, Status*))     \
  X(void, OpKernelContext_Failure, (Context*, Status*))                                           \
  X(void, GetInput, (Context*, int, Tensor**, Status*))                                           \
  X(Tensor*, AllocateOutput, (Context*, int, Type, const int64_t*, int, size_t, Status*))         \
  X(void, MaybeLockVariableInputMutexesInOrder,                                                   \
    (Context*, bool, bool, const int*, size_t, CopyFunction, Locks**, Status*))                   \
  X(void, ReleaseVariableInputLockHolder, (Locks*))                                               \
  X(void, GetInputTensorFromVariable,                                                             \
    (Context*, int, bool, bool, bool, CopyFunction, Tensor**, Status*))

#define DECLARE(result, name, parameters) inline result(*name) parameters;
TF_FUNCTIONS(DECLARE)
#undef DECLARE

// The hash of `tf.strings.to_hash_bucket_fast`. It is no part of the C interface, and may be null.
inline uint64_t (*Fingerprint64)(const char*, size_t);

}  // namespace tf
