// Registers an op for each kernel, and runs a kernel for each member of its op.

#include <dlfcn.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <chrono>
#include <numeric>

#include "loops.h"
#include "member.h"

namespace {

using Kernel = void (*)(const Member&);
using Names = std::vector<std::string>;
using Status = std::unique_ptr<tf::Status, void (*)(tf::Status*)>;
using Shape = std::unique_ptr<tf::Shape, void (*)(tf::Shape*)>;

Status NewStatus() { return {tf::NewStatus(), tf::DeleteStatus}; }
Shape NewShape() { return {tf::NewShapeHandle(), tf::DeleteShapeHandle}; }

void* ReadAttributes(tf::Construction* construction) {
  const Status status = NewStatus();
  Member* member = new Member{};
  tf::OpKernelConstruction_GetAttrInt32(construction, "N", &member->count, status.get());
  tf::OpKernelConstruction_GetAttrInt32(construction, "threads", &member->threads, status.get());
  tf::OpKernelConstruction_GetAttrInt32(construction, "option", &member->option, status.get());
  return member;
}

template <Kernel kernel, int kVariables, bool kWrites>
void Compute(void* attributes, tf::Context* context) {
  const Status status = NewStatus();
  Member member = *static_cast<Member*>(attributes);
  member.context = context;
  member.status = status.get();
  const auto fail = [&](const Failure& failure) {
    const std::string text = "Member " + std::to_string(member.index) + ": " + failure.message;
    tf::SetStatus(member.status, failure.code, text.c_str());
    tf::OpKernelContext_Failure(context, member.status);
  };

  // TensorFlow 2.15 locks the right inputs only if they are the first ones, and are distinct.
  tf::Locks* locks = nullptr;
  std::vector<int> variables(kVariables * member.count);
  std::iota(variables.begin(), variables.end(), 0);
  if (kVariables) {
    tf::MaybeLockVariableInputMutexesInOrder(context, kWrites, /*sparse=*/true, variables.data(),
                                             variables.size(), CopyVariable, &locks, member.status);
  }
  try {
    for (member.index = 0; member.index < member.count; ++member.index) kernel(member);
  } catch (const Failure& failure) {
    fail(failure);
  } catch (const std::exception& error) {
    fail({error.what(), tf::kResourceExhausted});
  }
  tf::ReleaseVariableInputLockHolder(locks);
}

// Where an output's shape comes from: the input list that gives its leading dimensions, and the
// one whose rows give the rest.
constexpr int kAnyLength = -1, kNoRows = -1;

template <int kInputs, int... kSources>
void InferShapes(tf::ShapeContext* context, tf::Status* status) {
  const int count = int(tf::ShapeInferenceContextNumInputs(context)) / kInputs;
  const std::vector<int> sources{kSources...};
  for (int output = 0; output < count * int(sources.size()) / 2; ++output) {
    const int leading = sources[output / count * 2], rows = sources[output / count * 2 + 1];
    Shape shape(tf::ShapeInferenceContextVectorFromSize(context, -1), tf::DeleteShapeHandle);
    if (leading != kAnyLength) {
      tf::ShapeInferenceContextGetInput(context, leading * count + output % count, shape.get(),
                                        status);
    }
    if (rows != kNoRows) {
      const Shape whole = NewShape(), row = NewShape();
      tf::ShapeInferenceContextGetInput(context, rows * count + output % count, whole.get(),
                                        status);
      tf::ShapeInferenceContextSubshape(context, whole.get(), 1, INT64_MAX, row.get(), status);
      tf::ShapeInferenceContextConcatenateShapes(context, shape.get(), row.get(), shape.get(),
                                                 status);
    }
    tf::ShapeInferenceContextSetOutput(context, output, shape.get(), status);
  }
}

void InferScalar(tf::ShapeContext* context, tf::Status* status) {
  const Shape scalar(tf::ShapeInferenceContextScalar(context), tf::DeleteShapeHandle);
  tf::ShapeInferenceContextSetOutput(context, 0, scalar.get(), status);
}

void NoShapes(tf::ShapeContext*, tf::Status*) {}

// Each input and output is a list of N tensors, and is given by their type. A type such as `T1`
// is an attribute, which is named after the first input that has it.
template <Kernel kernel, int kVariables = 0, bool kWrites = false>
void Register(const std::string& name, const Names& inputs, const Names& outputs,
              tf::ShapeFunction shapes) {
  const Status status = NewStatus();
  const std::string type = "Harness" + name;
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(type.c_str());
  for (const char* attribute : {"N: int >= 1", "threads: int >= 1", "option: int"}) {
    tf::OpDefinitionBuilderAddAttr(op, attribute);
  }
  for (size_t list = 0; list < inputs.size(); ++list) {
    const std::string number = std::to_string(list);
    const std::string tensors = inputs[list] == "ref" ? "Ref(N * float)" : "N * " + inputs[list];
    tf::OpDefinitionBuilderAddInput(op, ("input" + number + ": " + tensors).c_str());
    if (inputs[list] == "T" + number) {
      tf::OpDefinitionBuilderAddAttr(op, (inputs[list] + ": {int32, int64}").c_str());
    }
  }
  for (size_t list = 0; list < outputs.size(); ++list) {
    const std::string output = "output" + std::to_string(list) + ": N * " + outputs[list];
    tf::OpDefinitionBuilderAddOutput(op, output.c_str());
  }
  tf::OpDefinitionBuilderSetIsStateful(op, kVariables > 0);
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, shapes);
  tf::RegisterOpDefinition(op, status.get());
  const auto destroy = [](void* attributes) { delete static_cast<Member*>(attributes); };
  tf::RegisterKernelBuilder(type.c_str(),
                            tf::NewKernelBuilder(type.c_str(), "CPU", ReadAttributes,
                                                 Compute<kernel, kVariables, kWrites>, destroy),
                            status.get());
}

// Registers one op for resource variables, and one for TensorFlow 1's reference variables.
template <Kernel kernel, int kVariables>
void RegisterUpdate(const std::string& name, int settings) {
  for (const std::string variable : {"resource", "ref"}) {
    Names inputs(kVariables, variable);
    inputs.insert(inputs.end(), {"float", "T" + std::to_string(kVariables + 1)});
    inputs.insert(inputs.end(), settings, "float");
    const std::string prefix = variable == "ref" ? "Ref" : "";
    Register<kernel, kVariables, true>(prefix + name, inputs, {}, NoShapes);
  }
}

// Stands in for TensorFlow's Timestamp, which refuses to run under op determinism.
void RegisterClock() {
  const Status status = NewStatus();
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder("HarnessClock");
  tf::OpDefinitionBuilderAddOutput(op, "seconds: double");
  tf::OpDefinitionBuilderSetIsStateful(op, true);
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, InferScalar);
  tf::RegisterOpDefinition(op, status.get());
  const auto read = [](void*, tf::Context* context) {
    const Status status = NewStatus();
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    tf::Tensor* output = tf::AllocateOutput(context, 0, tf::kDouble, nullptr, 0, 8, status.get());
    if (!output) return tf::OpKernelContext_Failure(context, status.get());
    *Tensor(output).data<double>() = std::chrono::duration<double>(now).count();
  };
  tf::RegisterKernelBuilder("HarnessClock",
                            tf::NewKernelBuilder("HarnessClock", "CPU", nullptr, read, nullptr),
                            status.get());
}

void RegisterAll() {
  RegisterClock();
  Register<Hash>("Hash", {"string", "int64"}, {"int64", "bool"},
                 InferShapes<2, 0, kNoRows, 0, kNoRows>);
  Register<Cross>("Cross",
                  {"int64", "T1", "string", "T3", "string", "T5", "string", "T7", "string"},
                  {"int64"}, InferShapes<9, kAnyLength, kNoRows>);
  Register<FillEmptyRows>("FillEmptyRows", {"int64", "T1", "int64"}, {"int64", "T1", "bool"},
                          InferShapes<3, kAnyLength, kNoRows, kAnyLength, kNoRows, kAnyLength,
                                      kNoRows>);
  Register<Unique>("Unique", {"T0", "bool"}, {"T0", "int32"},
                   InferShapes<2, kAnyLength, kNoRows, 0, kNoRows>);
  Register<Gather, 1>("Gather", {"resource", "T1", "bool", "float"}, {"float"},
                      InferShapes<4, 1, 3>);
  Register<Combine, 1>("Combine", {"resource", "T1", "T2", "T3", "bool", "float"}, {"float"},
                       InferShapes<6, kAnyLength, 5>);
  Register<SumByPlace>("SumByPlace", {"float", "T1", "T2", "bool", "T4", "float", "int64"},
                       {"float"}, InferShapes<7, 4, 5>);
  RegisterUpdate<Scatter, 1>("Scatter", 0);
  RegisterUpdate<Momentum, 2>("Momentum", 2);
  RegisterUpdate<Adagrad, 2>("Adagrad", 2);
  RegisterUpdate<Ftrl, 3>("Ftrl", 5);
  RegisterUpdate<Adam, 3>("Adam", 6);
  RegisterUpdate<LazyAdam, 3>("LazyAdam", 6);
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Raise this with `VERSION` in library.py whenever an op's inputs or a result's bits change.
EXPORT int harness_version() { return 2; }

// Uses vectors of up to `limit` bits, and returns the width that the CPU allows.
EXPORT int harness_use_vectors(int limit) {
  vector_bits = 128;
#if defined(__x86_64__)
  if (limit >= 256 && __builtin_cpu_supports("avx2")) vector_bits = 256;
#endif
  return vector_bits;
}

#if defined(__x86_64__)
// Makes this thread take denormal numbers for zero, as TensorFlow's own do. Returns its former mode.
EXPORT unsigned harness_flush_denormals() {
  const unsigned former = _mm_getcsr();
  _mm_setcsr(former | 0x8040);  // Flush to zero, and denormals are zero.
  return former;
}

EXPORT void harness_set_float_mode(unsigned mode) { _mm_setcsr(mode); }
#endif

// Takes the handle of TensorFlow's library. Returns the name of a function that it lacks, if any.
EXPORT const char* harness_register_ops(void* tensorflow, void* fingerprint) {
#define FIND(result, name, parameters)                                            \
  tf::name = reinterpret_cast<decltype(tf::name)>(dlsym(tensorflow, "TF_" #name)); \
  if (!tf::name) return "TF_" #name;
  TF_FUNCTIONS(FIND)
  tf::Fingerprint64 = reinterpret_cast<decltype(tf::Fingerprint64)>(fingerprint);
  RegisterAll();
  return nullptr;
}
