"""Estimates the speed of the Arm kernels' inner loops, without an Arm machine. Run `make test-arm` first.

It counts the instructions of each format's main loop, and has `llvm-mca` (18 or later) schedule them, from L1.
"""

import argparse
import re
import subprocess
from pathlib import Path

FORMATS = {
    "bfloat16": r"multiply_tile<[\w:]+Bfloat16Format<true>, (\d+)>",
    "int8": r"RotatedFormat<signed char>::multiply_chunk<(\d+)>",
    "int4": r"multiply_tile<[\w:]+Int4Format, (\d+)>",
    "Q4_0, Q4_K": r"multiply_codes<[\w:]+CodeFormat<\(sooner::Codes\)0>, (\d+)>",
    "Q6_K": r"multiply_codes<[\w:]+CodeFormat<\(sooner::Codes\)2>, (\d+)>",
    "Q8_0": r"multiply_codes<[\w:]+CodeFormat<\(sooner::Codes\)3>, (\d+)>",
}
PANEL, GROUP, PAIR = 16, 32, 2
"""A turn of a loop takes a panel of columns, and a group of inputs or, in bfloat16, a pair."""
ITERATIONS = 50


def functions(build: Path, variant: str, suffix: str) -> dict[str, list[tuple[int, str]]]:
    """The address and the text of each instruction."""
    file = build / f"csrc/kernels/CMakeFiles/variant_{variant}.dir/variant.cpp.o"
    command = [f"llvm-objdump{suffix}", "-dC", "--no-show-raw-insn", "--mattr=+dotprod,+i8mm", str(file)]
    parts = re.split(r"^[0-9a-f]+ <(.*)>:$", subprocess.check_output(command, text=True), flags=re.M)
    return {
        name: [(int(at, 16), text) for at, text in re.findall(r"^ *([0-9a-f]+):\s+(.*?)\s*(?://.*)?$", body, re.M)]
        for name, body in zip(parts[1::2], parts[2::2], strict=True)
    }


def main_loop(code: list[tuple[int, str]]) -> list[str]:
    """The longest run without a branch that ends by branching to its own start."""
    loops = []
    for end, text in code:
        if target := re.match(r"(?:b\.\w+|cbn?z)\s.*?0x([0-9a-f]+) <", text):
            body = [text for at, text in code if int(target[1], 16) <= at < end]
            loops += [body] * (not any(re.match(r"(b|b\.\w+|cbn?z|tbn?z|ret)\b(?!\.\d)", text) for text in body))
    return max(loops, key=len)


def cycles(loop: list[str], core: str, suffix: str) -> float:
    command = [f"llvm-mca{suffix}", "-mtriple=aarch64", f"-mcpu={core}", "-mattr=+dotprod,+i8mm"]
    report = subprocess.check_output([*command, f"-iterations={ITERATIONS}"], input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/arm"))
    parser.add_argument("--llvm-suffix", default="", help='such as "-19"')
    parser.add_argument("--cores", nargs="+", default=["apple-m1", "neoverse-v2"])
    arguments = parser.parse_args()
    print("format, variant, rows; instructions per 16 multiply-adds; multiply-adds per cycle on", *arguments.cores)
    variants = {
        name: functions(arguments.build, name, arguments.llvm_suffix) for name in ("portable", "neondot", "neoni8mm")
    }
    for format, pattern in FORMATS.items():
        for variant, found in variants.items():
            tiles = {int(match[1]): code for name, code in found.items() if (match := re.search(pattern, name))}
            for rows in (1, max(tiles)):
                loop, products = main_loop(tiles[rows]), rows * PANEL * (PAIR if format == "bfloat16" else GROUP)
                speeds = (products / cycles(loop, core, arguments.llvm_suffix) for core in arguments.cores)
                figures = "".join(f"{speed:7.1f}" for speed in speeds)
                print(f"{format:<11}{variant:<9}{rows:2}{16 * (len(loop) + 1) / products:7.2f}{figures}")


if __name__ == "__main__":
    main()
