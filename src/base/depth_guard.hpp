#pragma once

#include <string>

#include "base/limits.hpp"
#include "tensorkeep/error.hpp"

namespace tensorkeep {

/// Counts one level of a recursive traversal, and throws `Failure` past the limit.
template <class Failure = FormatError>
class DepthGuard {
 public:
  explicit DepthGuard(int& depth) : depth_(depth) {
    if (depth_ >= limits::kDepth) {
      throw Failure("the value is nested more than " + std::to_string(limits::kDepth) +
                    " levels deep, which is past the limit");
    }
    ++depth_;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace tensorkeep
