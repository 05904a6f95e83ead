kvferry_layer(control
  SOURCES address_plan.cpp agreement.cpp embedding_intake.cpp embedding_plan.cpp fanout_plan.cpp kv_intake.cpp kv_layout.cpp
          kv_overlap.cpp kv_plan.cpp kv_reslice.cpp receiving_rooms.cpp request_book.cpp sending_rooms.cpp
          slot_table.cpp)
# The API's vocabulary is defined there.
target_link_libraries(kvferry_control INTERFACE $<LINK_ONLY:kvferry_support>)
