-- Every step that must be atomic. ARGV is the key prefix, the format, an operation and its
-- arguments. Times are milliseconds on the server's clock. stores/turns.py states the rules.
local prefix, format = ARGV[1], ARGV[2]
local call = redis.call

local found_format = call('GET', prefix .. 'format')
if found_format and found_format ~= format then
    return redis.error_reply('ESSESSEY_FORMAT ' .. found_format)
end

local LIVE, CANCELS, SUSPECTS = prefix .. 'live', prefix .. 'cancels', prefix .. 'suspects'
local VERDICT_ID = '0-9007199254740991'
local UNATTENDED = 3600000 -- How long past its ttl a dead producer's turn waits to be noticed.
local RECEIPT = 600000 -- How long a sweep whose reply was lost can ask again what it reaped.

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function turn_key(id) return prefix .. 'turn:' .. id end
local function log_key(id) return prefix .. 'log:' .. id end
local function newest_key(stream) return prefix .. 'newest:' .. stream end

local function mark_format()
    if not found_format then call('SET', prefix .. 'format', format) end
end

local function keep_for(id, extra)
    local stream, ttl = unpack(call('HMGET', turn_key(id), 'stream', 'ttl'))
    local lifetime = string.format('%d', ttl + extra)
    call('PEXPIRE', turn_key(id), lifetime)
    call('PEXPIRE', log_key(id), lifetime)
    if call('GET', newest_key(stream)) == id then call('PEXPIRE', newest_key(stream), lifetime) end
end

local function extend(id, hold, suspect)
    call('ZADD', LIVE, now + hold, id)
    call(suspect and 'SADD' or 'SREM', SUSPECTS, id)
    keep_for(id, hold + UNATTENDED)
end

local function forget_lease(id)
    call('ZREM', LIVE, id)
    call('SREM', CANCELS, id)
    call('SREM', SUSPECTS, id)
end

local function finish(id, ending)
    call('HSET', turn_key(id), 'ending', ending)
    forget_lease(id)
    keep_for(id, 0)
end

local function has_lapsed(id)
    return tonumber(call('ZSCORE', LIVE, id) or 0) < now or call('SISMEMBER', SUSPECTS, id) == 1
end

local op = {}

function op.lookup(id)
    local header, ending = unpack(call('HMGET', turn_key(id), 'header', 'ending'))
    if not header then return {} end
    return {header, ending, ending == '' and has_lapsed(id) and 1 or 0}
end

function op.newest(stream)
    return op.lookup(call('GET', newest_key(stream)) or '')
end

function op.create(id, stream, header, holder, hold, ttl)
    local newest = op.newest(stream)
    if newest[2] == '' then return newest[1] == header and {} or newest end
    mark_format()
    -- First, because a full server refuses a script only if its first write needs memory.
    call('HSET', turn_key(id), 'header', header, 'stream', stream, 'holder', holder, 'ttl', ttl,
        'stored', 0, 'ending', '')
    call('DEL', log_key(id))
    call('SET', newest_key(stream), id)
    extend(id, hold)
    return {}
end

function op.claim(id, claimant, hold)
    local holder, ending = unpack(call('HMGET', turn_key(id), 'holder', 'ending'))
    if ending ~= '' or (holder ~= '' and holder ~= claimant) then return {} end
    call('HSET', turn_key(id), 'holder', claimant)
    extend(id, hold)
    return op.lookup(id)
end

local function write_batch(hold, id, writer, start, stop, final, renew, events)
    local holder, ending, stored = unpack(call('HMGET', turn_key(id), 'holder', 'ending', 'stored'))
    if not holder then return 'missing' end
    if holder == '' and ending == '' then -- The server came back from before the claim.
        holder = writer
        call('HSET', turn_key(id), 'holder', holder)
    end
    if holder ~= writer or (ending ~= '' and ending ~= 'ended') then return 'reaped' end
    if ending ~= '' then return stored end
    if renew == '1' then extend(id, hold) end
    if stored ~= '0' and call('EXISTS', log_key(id)) == 0 then
        call('HSET', turn_key(id), 'stored', 0) -- The log was evicted: have it written again.
        return '0'
    end
    if stored ~= start then return stored end
    if events == '' then return nil end
    call('XADD', log_key(id), '0-' .. stop, 'events', events, 'ending', final == '1' and 'ended' or '')
    call('HSET', turn_key(id), 'stored', stop)
    if final == '1' then
        finish(id, 'ended')
    elseif start == '0' then
        keep_for(id, hold + UNATTENDED)
    end
end

-- The batches come as one argument: each is a line of fields, and then that many bytes of events.
function op.write(hold, batches)
    local refused, at = {}, 1
    while at <= #batches do
        local id, writer, start, stop, final, renew, size, first =
            string.match(batches, '^(%S+) (%S+) (%d+) (%d+) (%d) (%d) (%d+)\n()', at)
        at = first + size
        local events = string.sub(batches, first, at - 1)
        local refusal = write_batch(hold, id, writer, start, stop, final, renew, events)
        if refusal then refused[#refused + 1] = {id, refusal} end
    end
    return refused
end

function op.states(ids)
    local found = {}
    for id in string.gmatch(ids, '%S+') do
        local ending = call('HGET', turn_key(id), 'ending')
        if ending then
            local state = ending ~= '' and 'ended' or has_lapsed(id) and 'overdue' or 'live'
            found[#found + 1] = id .. ' ' .. state
        end
    end
    return table.concat(found, ' ')
end

function op.cancel(id)
    if call('HGET', turn_key(id), 'ending') == '' then call('SADD', CANCELS, id) end
    return 1
end

function op.notices()
    return {table.concat(call('SMEMBERS', CANCELS), ' '), table.concat(call('SMEMBERS', SUSPECTS), ' ')}
end

function op.sweep(grace, reap, token)
    local receipt = prefix .. 'reaped:' .. token
    for _, id in ipairs(call('ZRANGE', LIVE, '-inf', now, 'BYSCORE', 'LIMIT', 0, 2000)) do
        local holder = call('HGET', turn_key(id), 'holder')
        if not holder then
            forget_lease(id)
        elseif reap == '1' and call('SISMEMBER', SUSPECTS, id) == 1 then
            local verdict = holder == '' and 'never_claimed' or 'producer_lost'
            call('XADD', log_key(id), VERDICT_ID, 'events', '', 'ending', verdict)
            finish(id, verdict)
            call('RPUSH', receipt, id)
            call('PEXPIRE', receipt, RECEIPT)
        else
            extend(id, grace, true)
        end
    end
    local headers = {}
    for _, id in ipairs(call('LRANGE', receipt, 0, -1)) do
        headers[#headers + 1] = call('HGET', turn_key(id), 'header') or nil
    end
    return headers
end

function op.wake(key)
    call('XADD', key, 'MAXLEN', 1, '*', 'wake', '')
    return call('PEXPIRE', key, 2000)
end

-- Plain streams of events. The index holds 'count', and '#' .. id for each id that is retained.

local function stream_keys(stream) return prefix .. 'events:' .. stream, prefix .. 'ids:' .. stream end

function op.append(stream, id, event, capacity, ttl)
    local events, index = stream_keys(stream)
    mark_format()
    local position = '0-' .. call('HINCRBY', index, 'count', 1)
    call('XADD', events, position, 'id', id, 'event', event)
    if id ~= '' then call('HSET', index, '#' .. id, position) end
    while call('XLEN', events) > tonumber(capacity) do
        local oldest = call('XRANGE', events, '-', '+', 'COUNT', 1)[1]
        local field = '#' .. oldest[2][2]
        if call('HGET', index, field) == oldest[1] then call('HDEL', index, field) end
        call('XTRIM', events, 'MAXLEN', call('XLEN', events) - 1)
    end
    call('PEXPIRE', index, ttl)
    return call('PEXPIRE', events, ttl)
end

function op.since(stream, id)
    local events, index = stream_keys(stream)
    local from = id == '' and '0-1' or call('HGET', index, '#' .. id)
    local entries = from and call('XRANGE', events, from, '+') or {}
    if not entries[1] or entries[1][1] ~= from then return 0 end
    local packed = {}
    for at = id == '' and 1 or 2, #entries do packed[#packed + 1] = entries[at][2][4] end
    return packed
end

function op.clear(stream)
    return call('DEL', stream_keys(stream))
end

return op[ARGV[3]](unpack(ARGV, 4))
