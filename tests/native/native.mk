# Checks of the C++ code under sanitizers and on another architecture. Paths are from the repository's root.

SUFFIX_SOURCES := $(filter-out %/bindings.cpp,$(wildcard csrc/suffix/*.cpp)) tests/native/stress_suffix.cpp
KERNEL_SOURCES := $(filter-out %/module.cpp %/bind_matrices.cpp %/dispatch.cpp,$(wildcard csrc/kernels/*.cpp)) \
	tests/native/check_kernels.cpp tests/native/portable_only.cpp
KERNEL_FLAGS := -ffp-contract=off -fno-math-errno -DSOONER_VARIANT=portable
CHECK_FLAGS := -std=c++20 -Wall -Wextra -pthread -Icsrc/suffix -Icsrc/kernels
SANITIZE_FLAGS := -O1 -g -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
SANITIZE_thread := -fsanitize=thread
SANITIZE_address := -fsanitize=address,undefined -fno-sanitize-recover=all
ARM_CXX ?= aarch64-linux-gnu-g++
CMAKE := PATH=$(CURDIR)/$(BIN):$$PATH cmake
HASHES := tests/native/logit_hashes.txt

.PHONY: sanitize fuzz test-variants test-arm

sanitize: $(addprefix build/sanitize/,suffix-thread suffix-address kernels-thread kernels-address)
	TSAN_OPTIONS=halt_on_error=1 build/sanitize/suffix-thread
	build/sanitize/suffix-address
	TSAN_OPTIONS=halt_on_error=1 build/sanitize/kernels-thread
	build/sanitize/kernels-address

# Python itself is not built for AddressSanitizer, so the runtime is preloaded, with the C++ library that it hooks.
fuzz: install
	$(CMAKE) -S . -B build/fuzz -G Ninja -DSOONER_SANITIZE=ON \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python --log-level=WARNING
	$(CMAKE) --build build/fuzz
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q -s --noconftest -p native.sanitized tests/native

test-variants: install
	$(CMAKE) --build build/native --target check_kernels same_logits
	build/native/tests/native/check_kernels
	build/native/tests/native/same_logits $(HASHES)

# An older core must not be given instructions that it lacks.
test-arm: install build/arm/suffix
	$(CMAKE) -S . -B build/arm -G Ninja -DSOONER_MODULES=OFF -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=$(ARM_CXX) -DCMAKE_EXE_LINKER_FLAGS=-static --log-level=WARNING
	$(CMAKE) --build build/arm --target check_kernels same_logits
	qemu-aarch64 -cpu max build/arm/tests/native/same_logits $(HASHES)
	test "$$(qemu-aarch64 -cpu max build/arm/tests/native/same_logits --variants)" = "neoni8mm neondot portable"
	qemu-aarch64 -cpu max build/arm/tests/native/check_kernels
	test "$$(qemu-aarch64 -cpu neoverse-n1 build/arm/tests/native/same_logits --variants)" = "neondot portable"
	test "$$(qemu-aarch64 -cpu cortex-a72 build/arm/tests/native/same_logits --variants)" = portable
	qemu-aarch64 build/arm/suffix

build/sanitize/suffix-%: $(SUFFIX_SOURCES) $(NATIVE_SOURCES)
	mkdir -p $(@D)
	$(CXX) $(CHECK_FLAGS) $(SANITIZE_FLAGS) $(SANITIZE_$*) $(SUFFIX_SOURCES) -o $@

build/sanitize/kernels-%: $(KERNEL_SOURCES) tests/native/bench.h $(NATIVE_SOURCES)
	mkdir -p $(@D)
	$(CXX) $(CHECK_FLAGS) $(KERNEL_FLAGS) $(SANITIZE_FLAGS) -g1 $(SANITIZE_$*) $(KERNEL_SOURCES) -o $@

build/arm/suffix: $(SUFFIX_SOURCES) $(NATIVE_SOURCES)
	mkdir -p $(@D)
	$(ARM_CXX) $(CHECK_FLAGS) -O2 -static $(SUFFIX_SOURCES) -o $@
