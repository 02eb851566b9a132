cmake_minimum_required(VERSION 3.24)
project(fastheads LANGUAGES CXX)

set(FASTHEADS_CUDA auto CACHE STRING "Build the CUDA module: auto, 1 or 0")
set(TORCH_CUDA_ARCH_LIST "" CACHE STRING "CUDA architectures, as torch spells them: 8.0;9.0+PTX")
option(FASTHEADS_EMULATOR "For tests: also compile the CUDA kernels for the host" OFF)
option(FASTHEADS_SANITIZE "For tests: build host code with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-fno-math-errno;-fno-trapping-math>")
if(FASTHEADS_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined,float-cast-overflow
                      -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# CPU

pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/bindings.cpp csrc/cpu/context.cpp)
target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)

# Call this from the oldest instruction set to the newest. The linker keeps the first copy of a
# template that they share, such as std::vector's, and that copy must run on every processor.
function(add_instruction_set name vector_bytes)
  add_library(cpu_${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE FH_ISA=${name} FH_VECTOR_BYTES=${vector_bytes})
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(cpu_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_cpu PRIVATE cpu_${name})
endfunction()

add_instruction_set(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC's generic tuning before version 11 splits unaligned 32-byte loads.
  add_instruction_set(avx2 32 -mavx2 -mfma -mtune=skylake)
  add_instruction_set(avx512 64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  add_library(cpu_bfloat16 OBJECT csrc/cpu/product/bfloat16.cpp)
  target_compile_options(cpu_bfloat16 PRIVATE -mavx512f -mavx512bw -mavx512bf16)
  target_link_libraries(_cpu PRIVATE cpu_bfloat16)
endif()

# CUDA

file(GLOB_RECURSE CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/cuda/*.cpp)

if(NOT FASTHEADS_CUDA MATCHES "^(auto|1|0)$")
  message(FATAL_ERROR "FASTHEADS_CUDA must be auto, 1 or 0, not '${FASTHEADS_CUDA}'")
endif()
if(NOT FASTHEADS_CUDA STREQUAL "0")
  find_program(NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin
               NO_CMAKE_SYSTEM_PATH)
  if(NOT NVCC AND FASTHEADS_CUDA STREQUAL "1")
    message(FATAL_ERROR "FASTHEADS_CUDA=1, but nvcc is neither on PATH nor under CUDA_HOME")
  endif()
endif()

if(NVCC AND NOT FASTHEADS_CUDA STREQUAL "0")
  set(architectures)
  if(TORCH_CUDA_ARCH_LIST)
    string(REGEX MATCHALL "[^ ;,]+" entries "${TORCH_CUDA_ARCH_LIST}")
    foreach(entry IN LISTS entries)
      if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
        message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST: '${entry}' is not like 8.0 or 9.0+PTX")
      endif()
      list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
      if(CMAKE_MATCH_3)
        list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
      endif()
    endforeach()
  else()
    execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
    foreach(architecture 75 80 90 100 120)
      if(known MATCHES "sm_${architecture}\n")
        list(APPEND architectures ${architecture}-real)
        set(newest ${architecture})
      endif()
    endforeach()
    list(APPEND architectures ${newest}-virtual)
  endif()

  set(CMAKE_CUDA_COMPILER ${NVCC})
  # PyPI's toolkit has its libraries in lib, where its own nvcc does not look.
  get_filename_component(toolkit_bin ${NVCC} DIRECTORY)
  if(EXISTS ${toolkit_bin}/../lib/libcudart_static.a)
    string(APPEND CMAKE_CUDA_FLAGS " -L\"${toolkit_bin}/../lib\"")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  pybind11_add_module(_cuda NO_EXTRAS ${CUDA_SOURCES})
  string(REGEX REPLACE "([0-9af]+)-real" "sm_\\1" names "${architectures}")
  string(REGEX REPLACE "([0-9af]+)-virtual" "compute_\\1" names "${names}")
  string(REPLACE ";" " " names "${names}")
  target_compile_definitions(_cuda PRIVATE FH_MODULE=_cuda FH_ARCHITECTURES="${names}")
endif()

if(FASTHEADS_EMULATOR)
  # The same kernels, against stand-ins for CUDA's headers.
  add_subdirectory(tests/emulator)
endif()
