# Rewrites the CUDA syntax that no macro can. For `sed -Ez`; lines keep their numbers.
s/<<<([^;]*)>>>\(/ * emulator::Chevrons(\1)(/g
s/__launch_bounds__\(([^{;]*)\)(\s+\w+\([^{;]*\) \{)/\2 emulator::CheckLaunchBounds(\1);/g
# A block has a thread of the host to itself. A declaration can name one or two variables.
s/__shared__ (\w+ (\w+)[^,;]*(, \w+)?[^,;]*;)/static thread_local \1 emulator::Share(\2\3);/g
