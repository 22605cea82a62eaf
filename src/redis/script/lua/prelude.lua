-- What a batch does once: it reads the clock and its keys.

local batch, is_retry, now = read('>dBd', ARGV[1])
-- Keys expire in real time, which goes on while a test's clock stands still.
local grace = 3600000
if now < 0 then
  local time = call('TIME')
  now, grace = time[1] * 1000000 + time[2], 0
end

-- MGET shows a key of another type as missing, and an ACL may not allow it. GET then tells which. It
-- also reads again the keys that this batch has written.
local values, written = try('MGET', unpack(KEYS)), {}

-- The first key holds the sender's latest reply, so that a batch that is sent again runs only once.
local latest = values[1] or try('GET', KEYS[1])
if type(latest) == 'string' and read('>d', latest) >= batch then return latest end

local answers = { pack('>dd', batch, now) }

