-- Plain streams of events. The index holds 'count', and '#' .. id for each id that is retained.

local function stream_keys(stream) return key('events', stream), key('ids', stream) end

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
