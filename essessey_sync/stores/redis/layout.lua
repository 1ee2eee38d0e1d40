-- The keys of format 2, and the steps that several scripts share. Each script is this file and
-- then one other, which adds operations to `op`. server.py ends it with the call to one of them.
-- KEYS[1] is the format's key. ARGV is the start of every other key, an operation and its
-- arguments. Times are milliseconds on the server's clock.
local call = redis.call
local op = {}

local FORMAT_KEY, base = KEYS[1], ARGV[1]
local FORMAT = '2'
local format = call('GET', FORMAT_KEY)

local LIVE, CANCELS, SUSPECTS = base .. 'live', base .. 'cancels', base .. 'suspects'
local UNPACKED = base .. 'unpacked'
local LOST_POSITION = '9007199254740991'

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function key(kind, name) return base .. kind .. ':' .. name end

local function turn_keys(id)
    return {key('turn', id), key('log', id), key('large', id), key('packing', id)}
end

local function mark_format()
    if not format then call('SET', FORMAT_KEY, FORMAT) end
end

-- Have a key that many turns share last at least until `expires`.
local function outlast(shared, expires)
    if call('PEXPIRETIME', shared) < tonumber(expires) then call('PEXPIREAT', shared, expires) end
end

-- An owner's index has turns by their expiry, so that it sheds them and goes with the last one.
local function trim_index(index)
    call('ZREMRANGEBYSCORE', index, '-inf', '(' .. now)
    local last = call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]
    if last then call('PEXPIREAT', index, last) end
end

local function add_to_index(index, id, expires)
    call('ZADD', index, expires, id)
    trim_index(index)
end

-- Have a turn, and everything that refers to it, last until `expires`.
local function keep_until(id, expires)
    local turn = key('turn', id)
    local stream, owner, ending = unpack(call('HMGET', turn, 'stream', 'owner', 'ending'))
    call('HSET', turn, 'expires', expires)
    for _, own in ipairs(turn_keys(id)) do call('PEXPIREAT', own, expires) end
    local newest = key('newest', stream)
    if call('GET', newest) == id then call('PEXPIREAT', newest, expires) end
    add_to_index(key('owned', owner), id, expires)
    if ending == '' then
        add_to_index(key('running', owner), id, expires)
        for _, shared in ipairs({LIVE, CANCELS, SUSPECTS}) do outlast(shared, expires) end
    end
end

local function queue_for_packing(id, expires)
    call('ZADD', UNPACKED, now, id)
    outlast(UNPACKED, expires)
end
