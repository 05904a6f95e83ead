kvferry_test(verbs VERBS
  SOURCES device_test.cpp fabric_test.cpp fake_verbs.cpp fake_wire.cpp lane_test.cpp rig.cpp
  LIBRARIES kvferry_transport)
