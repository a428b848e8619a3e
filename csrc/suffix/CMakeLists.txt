find_package(Threads REQUIRED)

nanobind_add_module(_suffix NOMINSIZE
  bindings.cpp chain_table.cpp index.cpp own_text.cpp shared_text.cpp tree_builder.cpp worker.cpp)
target_compile_options(_suffix PRIVATE -Wall -Wextra)
target_link_libraries(_suffix PRIVATE Threads::Threads)
install(TARGETS _suffix LIBRARY DESTINATION sooner)
