kvferry_test(engine VERBS
  SOURCES embedding_test.cpp interrupt_test.cpp kv_test.cpp one_sided_test.cpp ranks.cpp room_fault_test.cpp
  LIBRARIES kvferry)

kvferry_gpu_test(cuda_engine SOURCES gpu_kv_test.cpp gpu_stop_test.cpp gpu_test.cpp LIBRARIES kvferry_engine)
add_subdirectory(fanout)
