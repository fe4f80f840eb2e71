-- What each call does to the forest of tree.lua. It follows embedded.py, and a property test
-- holds the two to the same answers.

local function refuse(kind, message) return {refused = kind, message = message} end

local function now_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function is_pinned(name) return call('HEXISTS', PINS, name) == 1 end

-- A grant pins the deepest entry that it relies on. Only leaves are evicted, so that keeps
-- the chain.
local function add_grant(id, grant, ttl_ms, chain)
  call('HSET', GRANTS, id, pack(grant))
  call('HSET', GRANT_KEYS, id, chain)
  call('ZADD', EXPIRY, now_ms() + ttl_ms, id)
  count('grants', 1)
  if grant.pinned then call('HINCRBY', PINS, grant.pinned, 1) end
  if grant.writing then
    count('reserved_bytes', grant.size)
    for _, name in ipairs(grant.names) do call('SADD', RESERVED, name) end
  end
end

local function live_grant(id, writing)
  local grant = read(GRANTS, id)
  if grant and grant.writing == writing and tonumber(call('ZSCORE', EXPIRY, id)) > now_ms() then
    return grant
  end
end

local function end_grant(id, grant, committed)
  call('HDEL', GRANTS, id)
  call('HDEL', GRANT_KEYS, id)
  call('ZREM', EXPIRY, id)
  count('grants', -1)
  if grant.pinned and call('HINCRBY', PINS, grant.pinned, -1) <= 0 then
    call('HDEL', PINS, grant.pinned)
  end
  if grant.writing then
    count('reserved_bytes', -grant.size)
    for _, name in ipairs(grant.names) do
      call('SREM', RESERVED, name)
      if not committed then discard(name) end
    end
  end
end

local function too_many_grants()
  if total('grants') >= MAX_GRANTS then
    return refuse('busy', 'the pool has ' .. MAX_GRANTS .. ' transfers under way')
  end
end

local function make_room(size, spared, most)
  local limit, skipped = budget - total('reserved_bytes') - size, 0
  while most > 0 and (total('used_bytes') > limit or total('keys') > MAX_KEYS) do
    local name = call('ZRANGE', LEAVES, skipped, skipped)[1]
    if not name then return end
    if name == spared or is_pinned(name) then
      skipped = skipped + 1
    else
      -- Its parent is no older, so it takes its place after those that were skipped.
      drop_leaf(need(named(name)))
      count('evictions', 1)
      most = most - 1
    end
  end
end

-- How many leading sizes there is room for, and their sum.
local function within(sizes, room)
  local sum = 0
  for i, size in ipairs(sizes) do
    if sum + size > room then return i - 1, sum end
    sum = sum + size
  end
  return #sizes, sum
end

local function fit(sizes, head)
  local unreserved = budget - total('reserved_bytes')
  -- Evict nothing for the sake of what could never fit.
  local _, wanted = within(sizes, unreserved - (head and head.chain_size or 0))
  if wanted > 0 then make_room(wanted, head and head.name, #sizes + 20 * PAGE) end
  return within(sizes, unreserved - total('used_bytes'))
end

local function match(keys, entry)
  return entry and {keys, entry.tokens, entry.chain_size} or {0, 0, 0}
end

local function add_blocks(grant, keys, checksums, last)
  for i, name in ipairs(grant.names) do
    local twin = covering(grant.space, keys[i])
    -- Another writer of the same prefix may have committed first.
    if twin then discard(name) end
    last = twin or add(grant.space, last, {keys[i]}, name, checksums[i], grant.tokens[i], false)
  end
  if grant.tag ~= '' then retag(grant.tag, last) end
end

-- Stores it, and drops the tag's older snapshot and untagged ones that it extends.
local function add_snapshot(grant, keys, checksum)
  local older = {}
  for _, key in ipairs(keys) do
    for _, name in ipairs(under(ENDINGS, grant.space .. key, -1)) do
      older[#older + 1] = name
    end
  end
  local entry = add(grant.space, nil, keys, grant.names[1], checksum, grant.tokens[1], true)
  local before = grant.tag ~= '' and retag(grant.tag, entry)
  if before and before.snapshot then older[#older + 1] = before.name end
  for _, name in ipairs(older) do
    local old = named(name)
    if old and not (is_pinned(name) or is_tagged(old)) then drop_leaf(old) end
  end
end

local reads, writes = {}, {}

function reads.lookup(a, chain) return {match = match(longest(a.space, split(chain)))} end

function writes.lease(a, chain)
  local keys, last = longest(a.space, split(chain))
  local reply = {match = match(keys, last)}
  if not last or keys <= a.skip_keys then return reply end
  local refusal = too_many_grants()
  if refusal then return refusal end
  touch(last)
  local grant = {writing = false, pinned = last.name, names = {}, size = 0}
  local path, entry = {}, last
  while entry and entry.depth > last.depth - keys + a.skip_keys do
    path[#path + 1], entry = entry, parent_of(entry)
  end
  reply.names, reply.checksums = grant.names, {}
  for i = 1, #path do
    entry = path[#path + 1 - i]
    grant.names[i], reply.checksums[i] = entry.name, entry.checksum
    grant.size = grant.size + entry.size
  end
  add_grant(a.id, grant, a.ttl_ms, '')
  return reply
end

function reads.snapshot_keys(a)
  for _, place in ipairs(read(TAGS, a.tag) or {}) do
    if place[1] == a.space and need(named(place[2])).snapshot then
      local keys = split(need(call('HGET', KEYS_OF, place[2])))
      -- MessagePack would take raw bytes for text.
      for i, key in ipairs(keys) do keys[i] = {key:byte(2, -1)} end
      return keys
    end
  end
  return {}
end

function writes.reserve(a, chain)
  local keys, stored, last, first_offered = split(chain), 0, nil, 0
  if not a.snapshot then
    stored, last = longest(a.space, keys)
    first_offered = #keys - #a.sizes
  end
  if last and last.snapshot then return refuse('invalid', 'blocks cannot extend a snapshot') end
  local refusal = too_many_grants()
  if refusal then return refusal end
  local skipped, missing = stored - first_offered, {}
  -- Blocks that would leave a gap behind them could never be found.
  for i = 1, skipped >= 0 and #a.sizes - skipped or 0 do missing[i] = a.sizes[skipped + i] end
  local parts, size = fit(missing, last)
  if last then
    touch(last)
    if a.tag ~= '' and parts == 0 then retag(a.tag, last) end
  end
  if parts == 0 then return {stored = stored} end
  local grant = {
    writing = true, pinned = last and last.name, names = {}, tokens = {}, size = size,
    space = a.space, namespace = a.namespace, tag = a.tag, snapshot = a.snapshot,
  }
  for i = 1, parts do
    grant.names[i] = string.format('%s%04x-%s', a.stem, i - 1, digits(missing[i]))
    grant.tokens[i] = a.tokens[skipped + i]
  end
  if not a.snapshot then chain = table.concat(keys, '', stored + 1, stored + parts) end
  add_grant(a.id, grant, a.ttl_ms, chain)
  return {stored = stored, names = grant.names}
end

function writes.commit(a)
  local grant = live_grant(a.id, true)
  if not grant then return refuse('gone', 'no such reservation') end
  if #a.checksums ~= #grant.names then
    return refuse('invalid', 'the reservation needs ' .. #grant.names .. ' checksums')
  end
  local parent = grant.pinned and named(grant.pinned)
  if grant.pinned and not parent then
    end_grant(a.id, grant)
    return refuse('gone', 'the prefix that this reservation extends was removed')
  end
  local keys = split(call('HGET', GRANT_KEYS, a.id))
  for _, key in ipairs(grant.snapshot and {} or keys) do
    local twin = covering(grant.space, key)
    if twin and twin.snapshot then return refuse('invalid', 'blocks cannot extend a snapshot') end
  end
  add_space(grant.space, grant.namespace)
  if grant.snapshot then
    add_snapshot(grant, keys, a.checksums[1])
  else
    add_blocks(grant, keys, a.checksums, parent)
  end
  end_grant(a.id, grant, true)
  count('saves', 1)
  count('saved_bytes', grant.size)
  return {}
end

function writes.release(a)
  local grant = read(GRANTS, a.id)
  if not grant then return {} end
  end_grant(a.id, grant)
  if a.loaded_bytes > 0 then
    count('loads', 1)
    count('loaded_bytes', math.min(a.loaded_bytes, grant.size))
  end
  return {}
end

function writes.remove(a)
  if a.name and not named(a.name) then return {0} end
  local stack, dropped = {a.name or a.space}, 0
  while #stack > 0 and dropped < PAGE do
    local child = first_child(stack[#stack])
    if child then
      stack[#stack + 1] = child
    else
      local name = table.remove(stack)
      if name == a.name then count('damaged', 1) end
      if name ~= a.space then
        drop_leaf(need(named(name)))
        dropped = dropped + 1
      end
    end
  end
  return {dropped}
end

function reads.locate(a)
  local found = {}
  for i, place in ipairs(read(TAGS, a.tag) or {}) do
    local entry = need(named(place[2]))
    found[i] = {need(read(SPACES, entry.space))[1][1], entry.tokens, entry.chain_size}
  end
  return found
end

function reads.stats(a)
  for i, name in ipairs(a.names) do a.names[i] = total(name) end
  return a.names
end

local function scan(hash, cursor, size, make)
  local page, rows = call('HSCAN', hash, cursor, 'COUNT', size), {}
  for i = 1, #page[2], 2 do rows[#rows + 1] = make(page[2][i], decode(page[2][i + 1])) end
  return {page[1], rows}
end

function reads.usage(a)
  return scan(SPACES, a.cursor, PAGE, function(_, row) return row end)
end

function reads.blobs(a)
  return scan(ENTRIES, a.cursor, a.count, function(name, row) return {name, row[3]} end)
end

function reads.granted(a)
  local grant = live_grant(a.id, a.writing)
  if grant then return grant.names end
  return refuse('gone', a.writing and 'no such reservation' or 'no such lease')
end

function reads.unknown(a)
  local found = {}
  for _, name in ipairs(a.names) do
    if call('HEXISTS', ENTRIES, name) + call('SISMEMBER', RESERVED, name) == 0 then
      found[#found + 1] = name
    end
  end
  return found
end

function reads.garbage() return call('SRANDMEMBER', GARBAGE, PAGE) end

function writes.collected(a)
  for _, name in ipairs(a.names) do call('SREM', GARBAGE, name) end
  return {}
end

function writes.tend(a)
  local claimed = call('GET', STORE)
  if claimed and claimed ~= a.store then return refuse('store', claimed) end
  for _, id in ipairs(call('ZRANGEBYSCORE', EXPIRY, 0, now_ms(), 'LIMIT', 0, PAGE)) do
    end_grant(id, need(read(GRANTS, id)))
    count('expired', 1)
  end
  make_room(0, nil, PAGE)
  call('SET', STORE, a.store, 'PX', a.claim_ms)
  call('HSETNX', META, 'epoch', a.epoch)
  return {call('HGET', META, 'epoch')}
end

local operation = ARGV[2]
if writes[operation] then check_whole() end
return pack((writes[operation] or reads[operation])(cmsgpack.unpack(ARGV[3]), ARGV[4]))
