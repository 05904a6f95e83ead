# In a folder of its own, so that only a program that is sent there finds it.
add_library(kvferry_driver_double SHARED
  driver/contexts.cpp driver/functions.cpp driver/kernel.cpp driver/memory.cpp driver/rdma.cpp
  driver/sharing.cpp driver/streams.cpp)
target_include_directories(kvferry_driver_double PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kvferry_driver_double PRIVATE kvferry_api kvferry_cuda_headers Threads::Threads)
target_compile_options(kvferry_driver_double PRIVATE -O2)  # It runs the kernel.
set_target_properties(kvferry_driver_double PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/doubles)

if(KVFERRY_NCCL_INCLUDE_DIR)
  add_library(kvferry_nccl_double SHARED nccl/clique.cpp nccl/nccl.cpp)
  target_link_libraries(kvferry_nccl_double PRIVATE kvferry_driver_double kvferry_cuda_headers)
  set_target_properties(kvferry_nccl_double PROPERTIES
    OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/doubles)
endif()
