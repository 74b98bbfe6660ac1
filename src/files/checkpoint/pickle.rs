//! Python's pickle format, read as plain data. A call that it asks for is recorded and never made.

use std::collections::HashMap;

const MAX_OBJECTS: usize = 1 << 22;
const CORRUPT: &str = "its pickle is truncated or corrupt";

/// An object's place in its [`Pickle`]. Containers may share objects, and hold themselves.
pub(super) type Id = usize;

pub(super) enum Object<'a> {
    Integer(i64),
    Text(&'a str),
    /// Also a tuple.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function.
    Global {
        module: &'a str,
        name: &'a str,
    },
    Call {
        function: Id,
        arguments: Id,
    },
    /// What the pickle's writer stored elsewhere, and described by this object.
    Persistent(Id),
    /// None, a float, bytes and so on.
    Other,
}

pub(super) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads the pickle at the start of `bytes`, and leaves them at its end.
    pub fn read(bytes: &mut &'a [u8]) -> Result<Self, String> {
        let mut machine = Machine { bytes, ..Machine::default() };
        // Each opcode makes at most one object, reference or mark.
        for _ in 0..MAX_OBJECTS {
            match machine.take(1).ok_or(CORRUPT)?[0] {
                b'.' => {
                    *bytes = machine.bytes;
                    return Ok(Self { root: machine.stack.pop().ok_or(CORRUPT)?, objects: machine.objects });
                }
                opcode => machine.execute(opcode).ok_or(CORRUPT)?,
            }
        }
        Err(format!("its pickle is beyond the limit of 2^{} opcodes", MAX_OBJECTS.ilog2()))
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id]
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) = self.objects[id] { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<usize> {
        if let Object::Integer(value) = self.objects[id] { value.try_into().ok() } else { None }
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// What each persistent object is described by.
    pub fn persistent(&self) -> impl Iterator<Item = Id> {
        self.objects.iter().filter_map(|it| if let Object::Persistent(id) = it { Some(*id) } else { None })
    }
}

#[derive(Default)]
struct Machine<'a> {
    bytes: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The height of the stack at each mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    /// One opcode of protocols 2 to 5, which Python's `pickletools` documents. None if it cannot be done.
    fn execute(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            b'N' | 0x88 | 0x89 | 0x8f => Object::Other,
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => long(self.counted(1)?),
            0x8b => long(self.counted(4)?),
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'U' | b'C' | 0x8c => text(self.counted(1)?),
            b'T' | b'B' | b'X' => text(self.counted(4)?),
            0x8d | 0x8e | 0x96 => text(self.counted(8)?),
            b')' | b']' => Object::List(Vec::new()),
            0x85..=0x87 => Object::List(self.popped(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Object::List(self.marked()?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.marked()?),
            b'c' => Object::Global { module: self.line()?, name: self.line()? },
            0x93 => match self.popped(2)?.iter().map(|&id| &self.objects[id]).collect::<Vec<_>>()[..] {
                [&Object::Text(module), &Object::Text(name)] => Object::Global { module, name },
                _ => return None,
            },
            b'R' | 0x81 | 0x92 => {
                let parts = self.popped(if opcode == 0x92 { 3 } else { 2 })?;
                match self.objects[parts[0]] {
                    Object::Global { module: "collections", name: "OrderedDict" | "defaultdict" } => {
                        Object::Dict(Vec::new())
                    }
                    _ => Object::Call { function: parts[0], arguments: parts[1] },
                }
            }
            b'Q' => Object::Persistent(self.stack.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }

    /// The same for the opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            // The protocol's version, and a frame's length.
            0x80 | 0x95 => drop(self.take(if opcode == 0x80 { 1 } else { 8 })?),
            b'(' => self.marks.push(self.stack.len()),
            // The second sets an object's attributes, of which none is needed.
            b'0' | b'b' => drop(self.stack.pop()?),
            b'1' | 0x90 => drop(self.marked()?),
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    0x94 => self.memo.len(),
                    _ => self.number(if opcode == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last()?);
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            b'a' | b's' | b'e' | b'u' => {
                let added = match opcode {
                    b'a' => self.popped(1)?,
                    b's' => self.popped(2)?,
                    _ => self.marked()?,
                };
                let container = &mut self.objects[*self.stack.last()?];
                // A subclass of `dict` is made by a call, and then filled.
                if matches!((&container, opcode), (Object::Call { .. }, b's' | b'u')) {
                    *container = Object::Dict(Vec::new());
                }
                if let Object::List(items) | Object::Dict(items) = container {
                    items.extend(added);
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.bytes.split_off(..count)
    }

    /// An unsigned number of so many bytes.
    fn number(&mut self, width: usize) -> Option<usize> {
        self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)).try_into().ok()
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = self.number(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Option<&'a str> {
        let length = self.bytes.iter().position(|&byte| byte == b'\n')?;
        str::from_utf8(&self.take(length + 1)?[..length]).ok()
    }

    fn popped(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    /// What has been pushed since the last mark.
    fn marked(&mut self) -> Option<Vec<Id>> {
        let height = self.marks.pop()?;
        self.popped(self.stack.len().checked_sub(height)?)
    }
}

fn text(bytes: &[u8]) -> Object<'_> {
    str::from_utf8(bytes).map_or(Object::Other, Object::Text)
}

/// A signed integer of any width.
fn long(bytes: &[u8]) -> Object<'_> {
    let sign = bytes.last().map_or(0, |&top| i64::from(top as i8 >> 7));
    match bytes.len() {
        ..=8 => Object::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte))),
        _ => Object::Other,
    }
}
