# One suite, in two programs: for host memory, and for GPUs.
add_library(kvferry_fanout_suite OBJECT broadcast_test.cpp fault_test.cpp node.cpp rooms_test.cpp tier.cpp)
target_link_libraries(kvferry_fanout_suite PUBLIC kvferry_testing)

kvferry_test(fanout VERBS SOURCES host_test.cpp LIBRARIES kvferry_fanout_suite kvferry)

if(TARGET kvferry_nccl_double)
  kvferry_gpu_test(cuda_fanout SOURCES framework.cpp nccl_test.cpp sharing_test.cpp
    LIBRARIES kvferry_fanout_suite kvferry_engine)
  add_dependencies(test_cuda_fanout kvferry_nccl_double)
endif()
