kvferry_test(engine VERBS
  SOURCES embedding_test.cpp kv_test.cpp one_sided_test.cpp ranks.cpp room_fault_test.cpp
  LIBRARIES kvferry)
