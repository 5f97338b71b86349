# Rewrites the CUDA syntax that no macro can. For `sed -Ez`; lines keep their numbers.
s/<<<([^;]*)>>>\(/ * emulator::Chevrons(\1)(/g
s/__launch_bounds__\(([^{;]*)\)(\s+\w+\([^{;]*\) \{)/\2 emulator::CheckLaunchBounds(\1);/g
