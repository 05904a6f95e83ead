# cmake -DPTX=FILE -P LowerPtx.cmake
#
# A driver refuses PTX that names a newer version than its own, whatever instructions it holds. Ours needs
# nothing after CUDA 12.0, and the assembler checks that claim when it makes the machine code from this file.
file(READ ${PTX} text)
string(REGEX REPLACE "\n\\.version [0-9.]+" "\n.version 8.0" text "${text}")
file(WRITE ${PTX} "${text}")
