-- A turn's life, from its creation to its last debt. stores/turns.py states the rules.
local RECENT, ERASED, INDEBTED = base .. 'recent', base .. 'erased', base .. 'indebted'
local DUTIES = {'on_end', 'on_lost', 'recover'}
local MINUTE, HOUR = 60000, 3600000
local STEP = 1000 -- How many turns one call goes through, since nothing else runs meanwhile.
local MAX_INLINE_BYTES = 8192 -- logs.py has the same number.

local function expire_with(id, own) call('PEXPIREAT', own, call('HGET', key('turn', id), 'expires')) end

-- Add a chunk to a turn's log. Returns false if there is no log, and this may not start one.
-- XREAD limits entries and not bytes, so a large chunk's entry is empty and its events are apart.
local function append(id, stop, events, ending, may_start)
    local log, entry = key('log', id), '0-' .. stop
    local is_large = #events > MAX_INLINE_BYTES
    local inline = is_large and '' or events
    if not call('XADD', log, 'NOMKSTREAM', entry, 'events', inline, 'ending', ending) then
        if not may_start then return false end
        call('XADD', log, entry, 'events', inline, 'ending', ending)
        expire_with(id, log)
    end
    if is_large then
        call('HSET', key('large', id), stop, events)
        expire_with(id, key('large', id))
    end
    return true
end

-- Finding

function op.lookup(id)
    local header, recoverable, ending, ended_at, deadline, stopped = unpack(call('HMGET',
        key('turn', id), 'header', 'recoverable', 'ending', 'ended_at', 'deadline', 'stopped'))
    if not header then return false end
    local overdue = ending == '' and tonumber(deadline) <= now
    return {header, recoverable and 1 or 0, ending, ending ~= '' and ended_at or '0', overdue and 1 or 0,
        stopped and 1 or 0}
end

function op.newest(stream)
    return op.lookup(call('GET', key('newest', stream)) or '')
end

-- Calls `visit` with each id on one page of an owner's index. Returns the next page's cursor.
local function scan_owned(owner, cursor, visit)
    local page = call('ZSCAN', key('owned', owner), cursor, 'COUNT', STEP / 4)
    for at = 1, #page[2], 2 do visit(page[2][at]) end
    return page[1]
end

function op.owned(cursor, owner)
    local found = {}
    cursor = scan_owned(owner, cursor, function(id)
        local record = op.lookup(id)
        if record then found[#found + 1] = {call('HGET', key('turn', id), 'order'), record} end
    end)
    return {cursor, found}
end

local function add_for_a_minute(list, id)
    call('ZREMRANGEBYSCORE', list, '-inf', now - MINUTE)
    call('ZADD', list, now, id)
    call('PEXPIRE', list, MINUTE)
end

local function added_within(list, span)
    return call('ZRANGE', list, now - math.min(span, MINUTE), '+inf', 'BYSCORE')
end

function op.recent(span)
    local owners = {}
    for _, id in ipairs(added_within(RECENT, span)) do
        owners[id] = call('HGET', key('turn', id), 'owner') or nil
    end
    return cjson.encode(owners)
end

function op.states(ids)
    local states = {}
    for _, id in ipairs(cjson.decode(ids)) do
        local ending, deadline = unpack(call('HMGET', key('turn', id), 'ending', 'deadline'))
        if ending == '' then
            states[id] = tonumber(deadline) <= now and 'overdue' or 'live'
        elseif ending then
            states[id] = ending == 'erased' and 'erased' or 'ended'
        end
    end
    return cjson.encode(states)
end

-- Leases

-- A suspect turn's own `deadline` is 0, and its place in LIVE is the end of its grace.
local function extend(id, term, suspect)
    local turn, deadline = key('turn', id), now + term
    local before, ttl, expires = unpack(call('HMGET', turn, 'deadline', 'ttl', 'expires'))
    call('HSET', turn, 'deadline', suspect and 0 or deadline)
    if call('ZADD', LIVE, deadline, id) == 1 and expires then outlast(LIVE, expires) end
    if suspect then
        call('SADD', SUSPECTS, id)
        outlast(SUSPECTS, expires)
    elseif before == '0' then
        call('SREM', SUSPECTS, id)
    end
    -- A dead producer's turn waits for a process to notice it. The slack keeps most renewals cheap.
    if tonumber(expires or 0) < deadline + ttl + HOUR / 2 then keep_until(id, deadline + ttl + HOUR) end
end

local function forget_lease(id, owner)
    call('ZREM', LIVE, id)
    call('SREM', CANCELS, id)
    call('SREM', SUSPECTS, id)
    if owner then call('ZREM', key('running', owner), id) end
end

local function is_over_limit(owner, limit)
    local running = key('running', owner)
    if call('ZCARD', running) < limit then return false end
    for _, id in ipairs(call('ZRANGE', running, 0, STEP)) do -- The server may have evicted some.
        if call('EXISTS', key('turn', id)) == 0 then call('ZREM', running, id) end
    end
    return call('ZCARD', running) >= limit
end

-- Returns the `order` of the turn that is no longer its stream's newest.
local function supersede(id, ttl)
    local order, expires = unpack(call('HMGET', key('turn', id), 'order', 'expires'))
    if tonumber(expires) > now + ttl then
        keep_until(id, now + ttl)
        call('ZADD', INDEBTED, 'XX', now + ttl, id)
    end
    return order
end

function op.create(id, stream, owner, header, previous, recoverable, holder, term, ttl, limit, stop, events)
    local turn = key('turn', id)
    local ending = call('HGET', turn, 'ending')
    if ending then return ending == 'erased' and 'superseded' end
    local newest_id = call('GET', key('newest', stream)) or ''
    local newest = op.lookup(newest_id)
    if previous ~= '' and not (newest and newest_id == previous) then return 'superseded' end
    if newest and newest[3] == '' then return newest end
    if limit ~= '' and is_over_limit(owner, tonumber(limit)) then return 'over_limit' end

    mark_format()
    local order = clock[1] * 1000000 + clock[2]
    if newest then order = math.max(order, supersede(newest_id, ttl) + 1) end -- Clocks step back.
    call('UNLINK', unpack(turn_keys(id))) -- Eviction can leave a log with no turn.
    call('HSET', turn, 'header', header, 'stream', stream, 'owner', owner, 'order', order,
        'holder', holder, 'ttl', ttl, 'stored', stop, 'ending', '')
    if recoverable == '1' then call('HSET', turn, 'recoverable', 1) end
    call('SET', key('newest', stream), id)
    extend(id, term)
    if stop ~= '0' then append(id, stop, events, '', true) end
    add_for_a_minute(RECENT, id)
    return false
end

function op.claim(id, claimant, term, recoverable)
    local turn = key('turn', id)
    local holder, ending = unpack(call('HMGET', turn, 'holder', 'ending'))
    if ending ~= '' or (holder ~= '' and holder ~= claimant) then return false end
    call('HSET', turn, 'holder', claimant)
    if recoverable == '1' then call('HSET', turn, 'recoverable', 1) end
    extend(id, term)
    return op.lookup(id)
end

-- Debts. Each is the fields `due:<duty>` and `tries:<duty>`, and is queued once its turn has ended.

local function set_due(id, duty, due)
    local turn, queue = key('turn', id), key('debts', duty)
    call('HSET', turn, 'due:' .. duty, due)
    local ending, expires = unpack(call('HMGET', turn, 'ending', 'expires'))
    if ending == '' then return end
    call('ZADD', queue, due, id)
    call('ZADD', INDEBTED, expires, id)
    outlast(queue, expires)
    outlast(INDEBTED, expires)
end

local function unqueue_debts(id)
    for _, duty in ipairs(DUTIES) do call('ZREM', key('debts', duty), id) end
    call('ZREM', INDEBTED, id)
end

function op.take_debts(limits, term)
    local taken = {}
    for duty, limit in pairs(cjson.decode(limits)) do
        local queue = key('debts', duty)
        for _, id in ipairs(call('ZRANGE', queue, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)) do
            local record = op.lookup(id)
            if record and record[3] ~= '' then
                set_due(id, duty, now + term)
                taken[#taken + 1] = {record, duty, call('HINCRBY', key('turn', id), 'tries:' .. duty, 1)}
            else
                call('ZREM', queue, id)
            end
        end
    end
    return taken
end

function op.settle_debts(delays)
    for _, entry in ipairs(cjson.decode(delays)) do
        local id, duty, delay = unpack(entry)
        if delay == cjson.null then
            call('HDEL', key('turn', id), 'due:' .. duty, 'tries:' .. duty)
            call('ZREM', key('debts', duty), id)
        elseif call('HEXISTS', key('turn', id), 'due:' .. duty) == 1 then
            set_due(id, duty, now + delay)
        end
    end
end

-- Turns expire by themselves, but their places in the queues do not.
function op.purge()
    local expired = call('ZRANGE', INDEBTED, '-inf', '(' .. now, 'BYSCORE', 'LIMIT', 0, STEP)
    for _, id in ipairs(expired) do unqueue_debts(id) end
    return #expired == STEP and 1 or 0
end

-- Ending

local function seal(id, terms)
    call('HSET', key('turn', id), 'last_stop', terms.stop, 'last_events', terms.events,
        'last_ending', terms.ending, 'ended_at', terms.ended_at, 'keep', terms.keep)
    for duty, delay in pairs(terms.debts) do set_due(id, duty, now + delay) end
end

local function release(id)
    local turn = key('turn', id)
    local owner, stop, events, ending, keep = unpack(call('HMGET', turn,
        'owner', 'last_stop', 'last_events', 'last_ending', 'keep'))
    local expires = now + math.max(keep, 1) -- An expiry of `now` would delete keys in mid-step.
    append(id, stop, events, ending, true)
    call('HDEL', turn, 'last_events', 'last_ending', 'keep')
    call('HSET', turn, 'ending', ending)
    forget_lease(id, owner)
    keep_until(id, expires)
    queue_for_packing(id, expires)
    for _, duty in ipairs(DUTIES) do
        local due = call('HGET', turn, 'due:' .. duty)
        if due then set_due(id, duty, due) end
    end
end

local function reap(id)
    local holder, sealed, recoverable, ttl = unpack(call('HMGET', key('turn', id),
        'holder', 'last_stop', 'recoverable', 'ttl'))
    if not sealed then
        local ending = holder == '' and 'never_claimed' or recoverable and 'recovering' or 'producer_lost'
        seal(id, {stop = LOST_POSITION, events = '', ending = ending, ended_at = now / 1000, keep = ttl,
            debts = {on_end = 0, on_lost = 0, recover = ending == 'recovering' and 0 or nil}})
    end
    release(id)
end

function op.sweep(grace, may_reap)
    local reaped = 0
    for _, id in ipairs(call('ZRANGE', LIVE, '-inf', now, 'BYSCORE', 'LIMIT', 0, STEP)) do
        local ending, deadline = unpack(call('HMGET', key('turn', id), 'ending', 'deadline'))
        if ending ~= '' then
            forget_lease(id)
        elseif may_reap == '1' and deadline == '0' then
            reap(id)
            reaped = reaped + 1
        else
            extend(id, grace, true)
        end
    end
    return reaped
end

-- Writing

-- Returns why the batch is refused, or nothing.
local function write_batch(term, id, writer, renew, start, stop, events, terms)
    local turn = key('turn', id)
    local holder, ending, stored, sealed = unpack(call('HMGET', turn, 'holder', 'ending', 'stored', 'last_stop'))
    if not holder then return ending or 'missing' end
    if ending ~= '' then
        return not (holder == writer and sealed and sealed ~= LOST_POSITION) and 'reaped'
    elseif holder == '' then
        call('HSET', turn, 'holder', writer)
    elseif holder ~= writer then
        return 'reaped'
    end
    if renew then extend(id, term) end

    local appends = stop ~= start and stored == start and not sealed
    local has_log
    if appends then
        has_log = append(id, stop, events, '', stored == '0')
    else
        has_log = stored == '0' or call('EXISTS', key('log', id)) == 1
    end
    if not has_log then -- It was evicted. The holder writes it again, and then seals again.
        call('HSET', turn, 'stored', 0)
        call('HDEL', turn, 'last_stop')
        return 0
    elseif appends then
        call('HSET', turn, 'stored', stop)
    elseif stored ~= start or stop ~= start then
        return tonumber(stored)
    end

    if not terms then return end
    if not sealed then seal(id, terms) end
    if terms.paid then call('HDEL', turn, 'due:on_end') end
    if terms.release then release(id) end
end

-- The batches come as one argument. Each is a line of fields, of which the last is its seal's
-- terms as JSON or is empty, and then the bytes of its events and of its seal's.
function op.write(term, batches)
    local refused, at = {}, 1
    while at <= #batches do
        local id, writer, renew, start, stop, size, terms, first =
            string.match(batches, '^(%S+) (%S+) (%d) (%d+) (%d+) (%d+) (%S*)\n()', at)
        at = first + size
        local events = string.sub(batches, first, at - 1)
        terms = terms ~= '' and cjson.decode(terms)
        if terms then terms.events, at = string.sub(batches, at, at + terms.size - 1), at + terms.size end
        refused[id] = write_batch(term, id, writer, renew == '1', start, stop, events, terms) or nil
    end
    return cjson.encode(refused)
end

-- Stopping

function op.cancel(id)
    local ending, expires = unpack(call('HMGET', key('turn', id), 'ending', 'expires'))
    if ending and ending ~= 'erased' then call('HSET', key('turn', id), 'stopped', 1) end
    if ending ~= '' then return end
    call('SADD', CANCELS, id)
    outlast(CANCELS, expires)
end

function op.notices()
    return cjson.encode({call('SMEMBERS', CANCELS), call('SMEMBERS', SUSPECTS), added_within(ERASED, MINUTE)})
end

local function erase_turn(id, owner, erased)
    local turn, record = key('turn', id), op.lookup(id)
    if not record then return end
    local order, ttl = unpack(call('HMGET', turn, 'order', 'ttl'))
    erased[#erased + 1] = {order, record}
    call('UNLINK', unpack(turn_keys(id)))
    call('HSET', turn, 'ending', 'erased')
    call('PEXPIRE', turn, record[3] == '' and ttl + HOUR or MINUTE)
    forget_lease(id, owner)
    unqueue_debts(id)
    call('ZREM', UNPACKED, id)
    call('ZREM', RECENT, id)
    call('ZREM', key('owned', owner), id)
    add_for_a_minute(ERASED, id)
end

function op.erase(cursor, owner, only_stream)
    local erased = {}
    cursor = scan_owned(owner, cursor, function(id)
        local stream = call('HGET', key('turn', id), 'stream')
        if stream and (only_stream == '' or only_stream == stream) then
            erase_turn(id, owner, erased)
            -- A scan can miss a turn that was created since its first page, to continue this one.
            erase_turn(call('GETDEL', key('newest', stream)) or '', owner, erased)
        end
    end)
    trim_index(key('owned', owner))
    return {cursor, erased}
end
