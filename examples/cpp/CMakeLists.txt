# cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH="TENSORKEEP_PREFIX;TORCH_PREFIX"
cmake_minimum_required(VERSION 3.24)
project(tensorkeep_examples LANGUAGES CXX)

find_package(tensorkeep 0.2 REQUIRED)

add_executable(infer infer.cpp)
target_link_libraries(infer PRIVATE tensorkeep::tensorkeep)

# `python -c "import torch; print(torch.utils.cmake_prefix_path)"` gives the torch wheel's prefix.
find_package(Torch QUIET)
if(Torch_FOUND)
  add_executable(train train.cpp)
  target_link_libraries(train PRIVATE tensorkeep::tensorkeep torch)
endif()
