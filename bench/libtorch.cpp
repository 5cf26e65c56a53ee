// Usage: libtorch ACTION FILE LAYERS WIDTH. Prints the seconds that one save or load takes.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <iostream>

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>
#include <tensorkeep/libtorch.hpp>

// NOLINTNEXTLINE(bugprone-exception-escape): a failure ends the benchmark.
int main(int /*argc*/, char** argv) {
  const std::string action = argv[1];
  const std::string path = argv[2];
  const int width = std::stoi(argv[4]);
  torch::nn::Sequential model;
  for (int layer = std::stoi(argv[3]); layer > 0; --layer)
    model->push_back(torch::nn::Linear(width, width));

  const auto start = std::chrono::steady_clock::now();
  if (action == "tensorkeep save") tensorkeep::save(tensorkeep::libtorch::state_dict(*model), path);
  if (action == "tensorkeep load") tensorkeep::libtorch::load_state_dict(*model, path);
  if (action == "libtorch load") torch::load(model, path);
  if (action == "libtorch save") {
    torch::save(model, path);
    ::fsync(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  }
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
