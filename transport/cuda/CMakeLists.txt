target_sources(kvferry_transport PRIVATE
  borrower.cpp chores.cpp copy_memory.cpp event_watch.cpp gpu_mover.cpp lender.cpp mover.cpp presence.cpp
  resident.cpp staged.cpp station.cpp stragglers.cpp table.cpp vmm.cpp walk.cpp)

# 12.3 brought FABRIC handles. Only the headers and the compiler are used: nothing of CUDA is linked.
find_package(CUDAToolkit 12.3 QUIET)
if(NOT CUDAToolkit_FOUND)
  message(NOTICE "kvferry: GPU memory is left out, because the CUDA toolkit (12.3 or later) is not installed")
  target_sources(kvferry_transport PRIVATE absent.cpp nccl_absent.cpp)
  return()
endif()
add_library(kvferry_cuda_headers INTERFACE)
target_include_directories(kvferry_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})

set(machines sm_80 sm_90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND machines sm_100)
endif()
list(TRANSFORM machines PREPEND -gencode=arch=compute_80,code=)
set(ptx ${CMAKE_CURRENT_BINARY_DIR}/kernel.ptx)
set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(OUTPUT ${ptx} ${fatbin}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ptx -arch=compute_80 -std=c++20 --expt-relaxed-constexpr
          -I${PROJECT_SOURCE_DIR}/include -o ${ptx} ${CMAKE_CURRENT_SOURCE_DIR}/kernel.cu
  COMMAND ${CMAKE_COMMAND} -DPTX=${ptx} -P ${CMAKE_CURRENT_SOURCE_DIR}/LowerPtx.cmake
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin ${machines} -o ${fatbin} ${ptx}
  DEPENDS kernel.cu kernel.hpp LowerPtx.cmake ${PROJECT_SOURCE_DIR}/include/kvferry/pieces.hpp
  COMMENT "Compiling the gather/scatter kernel"
  VERBATIM)
add_custom_target(kvferry_kernel DEPENDS ${ptx} ${fatbin})
add_dependencies(kvferry_transport kvferry_kernel)

target_sources(kvferry_transport PRIVATE
  classify.cpp direct.cpp driver.cpp gpu.cpp launch.cpp sharing.cpp virtual_range.cpp)
target_include_directories(kvferry_transport SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_source_files_properties(launch.cpp TARGET_DIRECTORY kvferry_transport PROPERTIES
  COMPILE_DEFINITIONS "KVFERRY_KERNEL_FATBIN=\"${fatbin}\";KVFERRY_KERNEL_PTX=\"${ptx}\""
  OBJECT_DEPENDS "${ptx};${fatbin}")

find_path(KVFERRY_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} DOC "The folder that holds nccl.h")
if(NOT KVFERRY_NCCL_INCLUDE_DIR)
  message(NOTICE "kvferry: the NCCL back end is left out, because nccl.h is not installed")
  target_sources(kvferry_transport PRIVATE nccl_absent.cpp)
  return()
endif()
target_sources(kvferry_transport PRIVATE nccl.cpp)
target_include_directories(kvferry_transport SYSTEM PRIVATE ${KVFERRY_NCCL_INCLUDE_DIR})
target_include_directories(kvferry_cuda_headers SYSTEM INTERFACE ${KVFERRY_NCCL_INCLUDE_DIR})
