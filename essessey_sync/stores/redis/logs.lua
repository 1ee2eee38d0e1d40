-- Reading a turn's log, and repacking it once the turn has ended.
--
-- A log starts as a stream. Its repacked chunks gather in a hash, by their `stop`, which takes the
-- log's name when it is whole. A reader therefore finds one or the other, and never a mix.
local ENTRY_BYTES = 64 -- What a chunk counts for besides its events.
local PACKING_HOLD = 10000 -- How long other processes leave a log to the one that took it.

-- Each of these two calls `take` with the chunks after `position`, for as long as it returns true.
-- A chunk's size is that of its events when they are not compressed.

local function read_stream(id, position, take)
    local has_taken = false
    repeat
        local entries = call('XRANGE', key('log', id), '(0-' .. position, '+', 'COUNT', 100)
        for _, entry in ipairs(entries) do
            position = string.sub(entry[1], 3)
            local events, ending = entry[2][2], entry[2][4]
            if events == '' and position ~= LOST_POSITION then
                events = call('HGET', key('large', id), position)
            end
            if events then
                if not take(position, #events, events, ending) then return end
                has_taken = true
            elseif has_taken then
                return -- They were evicted. A page ends at the hole, so that packing cannot hide it.
            end
        end
    until #entries < 100
end

local function read_packed(id, position, take)
    local log = key('log', id)
    local sizes, last, ending = unpack(call('HMGET', log, 'sizes', 'last', 'ending'))
    for stop, size in string.gmatch(sizes, '(%d+):(%d+)') do
        if tonumber(stop) > tonumber(position)
            and not take(stop, size, call('HGET', log, stop), stop == last and ending or '') then
            return
        end
    end
end

local readers = {stream = read_stream, hash = read_packed}

-- Returns each id with the stop, events and ending of each of its chunks, in one flat list.
-- Each turn gets a share of `room`, so that one with a long backlog does not hold up the others.
function op.read(positions, room)
    local found = {}
    positions, room = cjson.decode(positions), tonumber(room)
    for index, wanted in ipairs(positions) do
        local id, position = unpack(wanted)
        local read, fields = readers[call('TYPE', key('log', id)).ok], {}
        local for_others = room - room / (#positions - index + 1)
        if read then
            read(id, position, function(stop, size, events, ending)
                local at = #fields
                fields[at + 1], fields[at + 2], fields[at + 3] = stop, events, ending
                room = room - size - ENTRY_BYTES
                return room > for_others
            end)
        end
        if #fields > 0 then found[#found + 1] = {id, fields} end
        if room <= 0 then break end
    end
    return found
end

-- Returns an ended turn whose log is still a stream, and the position that packing has reached.
function op.take_unpacked()
    local id = call('ZRANGE', UNPACKED, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1)[1]
    if not id then return false end
    call('ZADD', UNPACKED, now + PACKING_HOLD, id)
    return {id, call('HGET', key('packing', id), 'last') or '0'}
end

function op.stop_packing(id)
    call('UNLINK', key('packing', id))
    call('ZREM', UNPACKED, id)
end

-- Takes the chunk that follows `position`.
function op.add_packed(id, position, stop, events, ending, size)
    local log, packing = key('log', id), key('packing', id)
    local sizes, last = unpack(call('HMGET', packing, 'sizes', 'last'))
    local expires = call('HGET', key('turn', id), 'expires')
    if not expires or call('TYPE', log).ok ~= 'stream' then return op.stop_packing(id) end
    if (last or '0') ~= position then return end -- Another process got there first.
    sizes = (sizes or '') .. stop .. ':' .. size .. ' '
    call('HSET', packing, stop, events, 'sizes', sizes, 'last', stop, 'ending', ending)
    call('PEXPIREAT', packing, expires)
    if ending == '' then return call('ZADD', UNPACKED, 'XX', 0, id) end -- Its next step comes first.
    call('UNLINK', log, key('large', id))
    call('RENAME', packing, log)
    call('ZREM', UNPACKED, id)
end

-- A blocked XREAD also watches a key of its process's own, so that an entry there interrupts it.
function op.wake(wake_key)
    call('XADD', wake_key, 'MAXLEN', 1, '*', 'wake', '')
    call('PEXPIRE', wake_key, 2000)
end
