# `make sanitize` runs the suffix index's stress driver under ThreadSanitizer, then AddressSanitizer and UBSan.
# Paths are from the repository's root.

SUFFIX_SOURCES := $(filter-out %/bindings.cpp,$(wildcard csrc/suffix/*.cpp))
SUFFIX_FLAGS := -std=c++20 -O1 -g -Wall -Wextra -pthread -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
SUFFIX_FLAGS_thread := -fsanitize=thread
SUFFIX_FLAGS_address := -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: sanitize
sanitize: build/sanitize/suffix-thread build/sanitize/suffix-address
	TSAN_OPTIONS=halt_on_error=1 build/sanitize/suffix-thread
	build/sanitize/suffix-address

build/sanitize/suffix-%: $(SUFFIX_SOURCES) $(wildcard csrc/suffix/*.h) csrc/suffix/sanitize.mk
	mkdir -p $(@D)
	$(CXX) $(SUFFIX_FLAGS) $(SUFFIX_FLAGS_$*) $(SUFFIX_SOURCES) -o $@
