# What a build without the toolkit links, whatever this build has.
set(folder ${PROJECT_SOURCE_DIR}/transport/cuda)
kvferry_test(cuda_absent
  SOURCES absent_test.cpp ${folder}/absent.cpp ${folder}/mover.cpp ${folder}/vmm.cpp
  LIBRARIES kvferry_transport)

if(NOT TARGET kvferry_cuda_headers)
  message(NOTICE "kvferry: the GPU tests are left out, because the CUDA toolkit is not installed")
  return()
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/tests/doubles ${PROJECT_BINARY_DIR}/tests/doubles)

set(libraries kvferry_transport kvferry_cuda_headers)
add_executable(cuda_test_peer peer_main.cpp)
target_link_libraries(cuda_test_peer PRIVATE ${libraries})
add_library(kvferry_cuda_testing STATIC peer.cpp)
target_link_libraries(kvferry_cuda_testing PUBLIC kvferry_testing ${libraries})
add_dependencies(kvferry_cuda_testing cuda_test_peer kvferry_driver_double)

kvferry_test(cuda SOURCES classify_test.cpp copy_memory_test.cpp mover_test.cpp peering_test.cpp sharing_test.cpp
  LIBRARIES kvferry_cuda_testing)
kvferry_test(cuda_double SOURCES double_test.cpp LIBRARIES kvferry_cuda_testing)
kvferry_test(cuda_no_driver SOURCES no_driver_test.cpp LIBRARIES kvferry_engine)
add_test(NAME cuda_no_imex COMMAND test_cuda "a peer reads and writes VMM chunks as one span")

set_tests_properties(cuda cuda_double cuda_no_imex PROPERTIES
  ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:kvferry_driver_double>)
set_tests_properties(cuda_no_imex PROPERTIES ENVIRONMENT KVFERRY_DOUBLE_NO_IMEX=1 TIMEOUT 600)
