-- Moves what format 1 wrote to the keys of format 2, one page of a SCAN at a time.
--
-- The first step changes the format's key, so that released workers stop, and workers of this
-- release help until the last step. A cursor means nothing after a failover, so passes over the
-- keys go on until one of them finds nothing to move.
local MIGRATING = FORMAT .. ' (being migrated)'
local PROGRESS = base .. 'migration'
local old_base = string.sub(FORMAT_KEY, 1, -#'format' - 1)

local is_done = format ~= '1' and format ~= MIGRATING

local function move(name)
    if call('EXISTS', old_base .. name) == 1 then call('RENAME', old_base .. name, base .. name) end
end

local function move_turn(id, owner)
    local old = old_base .. 'turn:' .. id
    local stream, ending, ttl = unpack(call('HMGET', old, 'stream', 'ending', 'ttl'))
    if not stream then return end
    local turn, expires = key('turn', id), call('PEXPIRETIME', old)
    expires = math.max(expires < 0 and now + ttl or expires, now + 1)
    move('turn:' .. id)
    move('log:' .. id)
    -- Format 1 has no time of creation. This order is below any new turn's, with the newest of
    -- each stream above the rest.
    local order = expires
    if call('GET', old_base .. 'newest:' .. stream) == id then
        move('newest:' .. stream)
        order = 2 * expires
    end
    call('HSET', turn, 'owner', owner, 'order', order)
    if ending == '' then
        local deadline = call('ZSCORE', old_base .. 'live', id) or now
        call('HSET', turn, 'deadline', deadline)
        call('ZADD', LIVE, deadline, id)
        if call('SISMEMBER', old_base .. 'cancels', id) == 1 then call('SADD', CANCELS, id) end
    else
        queue_for_packing(id, expires)
    end
    keep_until(id, expires)
end

-- Moves the plain streams of one page. Returns its cursor, the next one, and its turns' headers,
-- since Lua has no SHA-256 for their owners' keys. Returns false when there is nothing left to do.
function op.scan()
    if is_done then return false end
    call('SET', FORMAT_KEY, MIGRATING)
    local cursor, headers = call('HGET', PROGRESS, 'cursor') or '0', {}
    local pattern = string.gsub(old_base, '%p', '\\%0') .. '[tei]*'
    local page = call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 1000)
    for _, old in ipairs(page[2]) do
        -- The keys of an app whose prefix starts with ours have more colons, or another type.
        local kind, name = string.match(string.sub(old, #old_base + 1), '^(%l+):([^:]+)$')
        if kind == 'turn' and call('TYPE', old).ok == 'hash' then
            headers[#headers + 1] = call('HGET', old, 'header') or nil
        elseif (kind == 'events' or kind == 'ids') and #name == 64 then
            move(kind .. ':' .. name)
            call('HSET', PROGRESS, 'moved', 1)
        end
    end
    return {cursor, page[1], headers}
end

function op.move_turns(cursor, next_cursor, owners)
    if is_done then return end
    for id, owner in pairs(cjson.decode(owners)) do
        move_turn(id, owner)
        call('HSET', PROGRESS, 'moved', 1)
    end
    if (call('HGET', PROGRESS, 'cursor') or '0') ~= cursor then return end -- Another did this page.
    call('HSET', PROGRESS, 'cursor', next_cursor)
    if next_cursor == '0' and call('HDEL', PROGRESS, 'moved') == 0 then
        call('UNLINK', PROGRESS, old_base .. 'live', old_base .. 'cancels', old_base .. 'suspects')
        call('SET', FORMAT_KEY, FORMAT)
    end
end
