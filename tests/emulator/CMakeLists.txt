list(TRANSFORM CUDA_KERNELS PREPEND ${PROJECT_SOURCE_DIR}/)
set_source_files_properties(${CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
pybind11_add_module(_emulated_cuda NO_EXTRAS ${PROJECT_SOURCE_DIR}/csrc/cuda/bindings.cpp
                    ${CUDA_KERNELS} fibers.cpp)
target_include_directories(_emulated_cuda BEFORE PRIVATE .)
target_compile_options(_emulated_cuda PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
target_compile_definitions(_emulated_cuda PRIVATE FH_MODULE=_emulated_cuda FH_ARCHITECTURES="host")
