-- What all parts of the script share. `script/mod.rs` joins them, and writes the layouts read here.
-- Numbers are doubles, so those that are stored are kept whole and under 2^53. Times are microseconds.

local call, try, pack, read = redis.call, redis.pcall, struct.pack, struct.unpack
local ceil, format = math.ceil, string.format

local CONTINUOUS, STEPPED, LOG, LANE_BYTES, EXACT = 0, 1, 2, 41, 2 ^ 52
local ENTRY = '>ddddd' -- at, total, cost, kept_at, kept_for

