// What a kernel sees of its op. An op does the same work for N members, such as N columns.
//
// Each of its inputs and outputs is a list with a tensor for each member, and the variables come
// first. A kernel is a function of one member, and throws a Failure for bad arguments.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "tensorflow_api.h"

struct Failure {
  std::string message;
  tf::Code code = tf::kInvalidArgument;
};

inline void Require(bool holds, const char* message) {
  if (!holds) throw Failure{message};
}

inline bool IsInRange(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

using Dims = std::vector<int64_t>;

class Tensor {
 public:
  explicit Tensor(tf::Tensor* owned) : tensor_(owned, tf::DeleteTensor) {}

  tf::Type type() const { return tf::TensorType(tensor_.get()); }
  int rank() const { return tf::NumDims(tensor_.get()); }
  int64_t size() const { return tf::TensorElementCount(tensor_.get()); }
  int64_t rows() const {
    Require(rank() > 0, "params must be at least 1 dimensional");
    return tf::Dim(tensor_.get(), 0);
  }
  // The number of values in a row.
  int64_t width() const {
    int64_t product = 1;
    for (int axis = rank() - 1; axis > 0; --axis) product *= tf::Dim(tensor_.get(), axis);
    return product;
  }
  // Returns `leading`, and then this tensor's dimensions from `first_axis` on.
  Dims dims(Dims leading = {}, int first_axis = 0) const {
    for (int axis = first_axis; axis < rank(); ++axis) {
      leading.push_back(tf::Dim(tensor_.get(), axis));
    }
    return leading;
  }
  template <class T = float>
  T* data() const {
    return static_cast<T*>(tf::TensorData(tensor_.get()));
  }

 private:
  std::unique_ptr<tf::Tensor, void (*)(tf::Tensor*)> tensor_;
};

// A tensor of int32 or int64, read as int64.
class Integers {
 public:
  explicit Integers(Tensor given) : tensor(std::move(given)), size(tensor.size()) {
    if (tensor.type() == tf::kInt32) {
      widened_.assign(tensor.data<int32_t>(), tensor.data<int32_t>() + size);
    }
    values_ = widened_.empty() ? tensor.data<int64_t>() : widened_.data();
  }
  int64_t operator[](int64_t index) const { return values_[index]; }

  const Tensor tensor;
  const int64_t size;

 private:
  std::vector<int64_t> widened_;
  const int64_t* values_;
};

// Which rows count as zero. A tensor with no values says that none does.
class Mask {
 public:
  Mask(Tensor given, int64_t rows) : tensor_(std::move(given)) {
    if (tensor_.size() == 0) return;
    Require(tensor_.size() == rows, "Number of batches of 'then' must match size of 'cond'");
    values_ = tensor_.data<bool>();
  }
  bool operator[](int64_t row) const { return values_ && values_[row]; }

 private:
  Tensor tensor_;
  const bool* values_ = nullptr;
};

// TensorFlow calls this if a reader still holds the values of a variable that is about to change.
inline void CopyVariable(tf::Context*, tf::Tensor* from, tf::Tensor* to) {
  const Tensor source(from), target(to);
  if (source.size()) std::memcpy(target.data(), source.data(), tf::TensorByteSize(from));
}

struct Member {
  tf::Context* context;
  tf::Status* status;
  int index;
  // The op's attributes.
  int count, threads, option;

  Tensor input(int list) const {
    tf::Tensor* found = nullptr;
    tf::GetInput(context, list * count + index, &found, status);
    return Checked(found);
  }
  float scalar(int list) const {
    const Tensor value = input(list);
    Require(value.rank() == 0, "A setting of the optimizer is not a scalar");
    return *value.data();
  }
  Tensor variable(int list) const {
    tf::Tensor* found = nullptr;
    tf::GetInputTensorFromVariable(context, list * count + index, /*lock_held=*/true,
                                   /*is_variant=*/false, /*sparse=*/true, CopyVariable, &found,
                                   status);
    Tensor value = Checked(found);
    Require(value.type() == tf::kFloat, "The variable does not hold float32");
    return value;
  }
  Tensor output(int list, tf::Type type, const Dims& dims) const {
    size_t bytes = type == tf::kBool ? 1 : type == tf::kInt64 ? 8 : 4;
    for (const int64_t dim : dims) bytes *= dim;
    return Checked(tf::AllocateOutput(context, list * count + index, type, dims.data(),
                                      int(dims.size()), bytes, status));
  }

 private:
  Tensor Checked(tf::Tensor* found) const {
    Tensor owned(found);
    if (tf::GetCode(status) != tf::kOk) throw Failure{tf::Message(status), tf::GetCode(status)};
    if (!found) throw Failure{"Attempting to use uninitialized variables", tf::kFailedPrecondition};
    return owned;
  }
};

// ids.cc
void Hash(const Member&);
void Cross(const Member&);
void FillEmptyRows(const Member&);
void Unique(const Member&);
// lookups.cc
void Gather(const Member&);
void Combine(const Member&);
void SumByPlace(const Member&);
// updates.cc
void Scatter(const Member&);
void Momentum(const Member&);
void Adagrad(const Member&);
void Ftrl(const Member&);
void Adam(const Member&);
void LazyAdam(const Member&);
