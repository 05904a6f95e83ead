add_library(kvferry_verbs_testing STATIC fake_verbs.cpp fake_wire.cpp rig.cpp)
target_link_libraries(kvferry_verbs_testing PUBLIC kvferry_testing kvferry_transport)

kvferry_test(verbs VERBS
  SOURCES device_test.cpp fabric_test.cpp lane_test.cpp packing_test.cpp rings_test.cpp routing_test.cpp
  LIBRARIES kvferry_verbs_testing)

kvferry_gpu_test(cuda_verbs SOURCES gpu_link_test.cpp LIBRARIES kvferry_verbs_testing)
