-- What all parts of the script share. `script/mod.rs` joins them, and writes the layouts read here.
-- Numbers are doubles, so those that are stored are kept whole and under 2^53. Times are microseconds.

local call, try, pack, read = redis.call, redis.pcall, struct.pack, struct.unpack
local floor, ceil, format = math.floor, math.ceil, string.format

local CONTINUOUS, STEPPED, LANE_BYTES, EXACT = 0, 1, 41, 2 ^ 52

