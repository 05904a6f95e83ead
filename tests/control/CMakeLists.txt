kvferry_test(control SOURCES address_plan_test.cpp intake_test.cpp kv_plan_test.cpp sending_rooms_test.cpp LIBRARIES kvferry_control)
